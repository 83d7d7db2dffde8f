package scsi

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/nodekit/nodekit/internal/statefile"
	"github.com/nodekit/nodekit/pod/volume"
)

const (
	recordName  = "iscsi.json"
	ifacePrefix = "iface-"
	defaultPort = "3260"
	// maxIfaceLength is iscsiadm's limit.
	maxIfaceLength = 64
	// maxIQNLength is that of RFC 3720.
	maxIQNLength = 223
)

var (
	// validIQN has no slash or comma, because iscsiadm makes file names of it too.
	validIQN   = regexp.MustCompile(`^(iqn|eui|naa)[^/\\,\p{Z}\p{C}]+$`)
	validIface = regexp.MustCompile(`^[0-9A-Za-z][0-9A-Za-z_.:-]*$`)

	// iscsiDirPattern undoes [iscsiAddress.dir], and iscsiIDPattern a request's id.
	iscsiDirPattern = regexp.MustCompile(`^(.+?:\d+)-((?:iqn|eui|naa).+)-lun-(\d+)$`)
	iscsiIDPattern  = regexp.MustCompile(`^(.+?):((?:iqn|eui|naa).+):(\d+)$`)
)

// iscsiAddress says how a LUN is reached. It is the content of the kubelet's iscsi.json.
type iscsiAddress struct {
	// VolName is the name of the PersistentVolume, or of an inline volume.
	VolName string
	// Portals have ports. The first is part of the directory's name.
	Portals []string
	IQN     string `json:"Iqn"`
	LUN     string `json:"Lun"`
	// InitIface is the interface that the volume names, and Iface the one in use. With an
	// InitiatorName, that is a copy which has this name.
	InitIface     string
	Iface         string
	InitiatorName string
}

// iscsiSource gives an inline volume the form of a persistent one.
func iscsiSource(spec volume.Spec) (source *v1.ISCSIPersistentVolumeSource, name string) {
	if bound := spec.PersistentVolume; bound != nil {
		return bound.Spec.ISCSI, bound.Name
	}
	inline := spec.Volume.ISCSI
	if inline == nil {
		return nil, ""
	}
	source = &v1.ISCSIPersistentVolumeSource{
		TargetPortal: inline.TargetPortal, Portals: inline.Portals, IQN: inline.IQN, Lun: inline.Lun,
		ISCSIInterface: inline.ISCSIInterface, InitiatorName: inline.InitiatorName,
		DiscoveryCHAPAuth: inline.DiscoveryCHAPAuth, SessionCHAPAuth: inline.SessionCHAPAuth,
		FSType: inline.FSType, ReadOnly: inline.ReadOnly,
	}
	if inline.SecretRef != nil {
		source.SecretRef = &v1.SecretReference{Name: inline.SecretRef.Name}
	}
	return source, spec.Volume.Name
}

func parseISCSIAddress(source *v1.ISCSIPersistentVolumeSource, name string) (*iscsiAddress, error) {
	a := &iscsiAddress{VolName: name, IQN: source.IQN, LUN: strconv.Itoa(int(source.Lun)), InitIface: cmp.Or(source.ISCSIInterface, "default")}
	for i, text := range slices.Concat([]string{source.TargetPortal}, source.Portals) {
		portal, ok := parsePortal(text)
		if !ok {
			field := fmt.Sprintf("iscsi.portals[%d]", i-1)
			if i == 0 {
				field = "iscsi.targetPortal"
			}
			return nil, invalid(field, text, "an address with an optional port")
		}
		a.addPortals(portal)
	}
	switch {
	case !validIQN.MatchString(a.IQN), len(a.IQN) > maxIQNLength:
		return nil, invalid("iscsi.iqn", a.IQN, "an iSCSI name")
	case source.Lun < 0:
		return nil, invalid("iscsi.lun", a.LUN, "0 or more")
	case !validIface.MatchString(a.InitIface), len(a.InitIface) > maxIfaceLength:
		return nil, invalid("iscsi.iscsiInterface", a.InitIface, "the name of an interface")
	case source.InitiatorName == nil:
		a.Iface = a.InitIface
	case !validIQN.MatchString(*source.InitiatorName), len(*source.InitiatorName) > maxIQNLength:
		return nil, invalid("iscsi.initiatorName", *source.InitiatorName, "an iSCSI name")
	case !validIface.MatchString(name), len(a.Portals[0]+":"+name) > maxIfaceLength:
		return nil, invalid("the volume's name", name, fmt.Sprintf("fit to name an interface, which has %d bytes with the portal", maxIfaceLength))
	default:
		a.InitiatorName, a.Iface = *source.InitiatorName, a.Portals[0]+":"+name
	}
	return a, nil
}

// parsePortal returns a portal with its port, and otherwise as it was spelt.
func parsePortal(text string) (portal string, ok bool) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = strings.TrimSuffix(strings.TrimPrefix(text, "["), "]"), defaultPort
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return "", false
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		return net.JoinHostPort(host, port), ip.Zone() == ""
	}
	return net.JoinHostPort(host, port), len(validation.IsDNS1123Subdomain(strings.ToLower(host))) == 0
}

// addPortals changes no copy of the address.
func (a *iscsiAddress) addPortals(portals ...string) {
	for _, portal := range portals {
		if !slices.Contains(a.Portals, portal) {
			a.Portals = append(slices.Clip(a.Portals), portal)
		}
	}
}

func (a *iscsiAddress) dir() string {
	return filepath.Join(ifacePrefix+a.Iface, iscsiDirName(a.Portals[0], a.IQN, a.LUN))
}

func iscsiDirName(portal, iqn, lun string) string { return portal + "-" + iqn + "-lun-" + lun }

// hasOwnIface reports whether the interface was made for an initiatorName.
func (a *iscsiAddress) hasOwnIface() bool { return strings.HasPrefix(a.Iface, a.Portals[0]+":") }

// save writes the record. It keeps the portals of an earlier one, which may have sessions.
func (a iscsiAddress) save(dir string) error {
	a.addPortals(recordedPortals(dir)...)
	encoded, _ := json.Marshal(a) // Strings always encode.
	return statefile.Write(filepath.Join(dir, recordName), append(encoded, '\n'))
}

// recordedPortals returns none if the record is missing or damaged.
func recordedPortals(dir string) (portals []string) {
	var record iscsiAddress
	content, _ := os.ReadFile(filepath.Join(dir, recordName))
	_ = json.Unmarshal(content, &record)
	for _, text := range record.Portals {
		if portal, ok := parsePortal(text); ok {
			portals = append(portals, portal)
		}
	}
	return portals
}

// iscsiAddressOf returns as much of an address as it takes to disconnect the disk of a directory.
func iscsiAddressOf(dir string) (*iscsiAddress, error) {
	iface, ok := strings.CutPrefix(filepath.Base(filepath.Dir(dir)), ifacePrefix)
	match := iscsiDirPattern.FindStringSubmatch(filepath.Base(dir))
	if !ok || match == nil {
		return nil, fmt.Errorf("iscsi detach disk: malformatted mnt path: %s", dir)
	}
	a := &iscsiAddress{Portals: []string{match[1]}, IQN: match[2], LUN: match[3], Iface: iface}
	a.addPortals(recordedPortals(dir)...)
	return a, nil
}

func removeRecord(dir string) error {
	return statefile.File[iscsiAddress]{Path: filepath.Join(dir, recordName)}.Remove()
}

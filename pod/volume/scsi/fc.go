package scsi

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/internal/dirlist"
	"github.com/nodekit/nodekit/pod/volume"
)

// maxWWIDLength leaves room for a prefix in the name of a link.
const maxWWIDLength = 250

var (
	validWWN  = regexp.MustCompile(`^[0-9A-Fa-f]{16}$`)
	validWWID = regexp.MustCompile(`^[0-9A-Za-z][0-9A-Za-z #+.:=@_-]*$`) // what udev leaves in a link's name
	// fcDirPattern undoes [fcAddress.dir] for WWNs.
	fcDirPattern = regexp.MustCompile(`^((?:[0-9A-Fa-f]{16}-)+)lun-(\d+)$`)
)

// fibreChannel reaches the disks that the fabric shows to the node's adapters.
type fibreChannel struct{ host *host }

// fcAddress has either WWNs and a LUN, or WWIDs.
type fcAddress struct {
	wwns  []string
	lun   string
	wwids []string
}

func (fibreChannel) pluginName() string { return "kubernetes.io/fc" }

func (fibreChannel) provides(spec volume.Spec) bool { return fcSource(spec) != nil }

func fcSource(spec volume.Spec) *v1.FCVolumeSource {
	if spec.PersistentVolume != nil {
		return spec.PersistentVolume.Spec.FC
	}
	return spec.Volume.FC
}

func (fc fibreChannel) parse(spec volume.Spec) (*request, error) {
	source := fcSource(spec)
	address, err := parseFCAddress(source)
	if err != nil {
		return nil, err
	}
	id := fmt.Sprint(source.WWIDs)
	if len(address.wwns) > 0 {
		id = fmt.Sprintf("%v:%s", address.wwns, address.lun)
	}
	return &request{
		id:       id,
		dir:      address.dir(),
		fsType:   source.FSType,
		readOnly: source.ReadOnly,
		connect:  func(ctx context.Context, _ string) ([]device, error) { return fc.connect(ctx, address) },
		peers:    fc.allDisks,
	}, nil
}

func parseFCAddress(source *v1.FCVolumeSource) (address fcAddress, _ error) {
	if len(source.TargetWWNs) > 0 {
		for i, wwn := range source.TargetWWNs {
			if !validWWN.MatchString(wwn) {
				return address, invalid(fmt.Sprintf("fc.targetWWNs[%d]", i), wwn, "16 hexadecimal digits")
			}
		}
		if source.Lun == nil || *source.Lun < 0 {
			return address, errors.New("fc.targetWWNs needs an fc.lun of 0 or more")
		}
		return fcAddress{wwns: source.TargetWWNs, lun: strconv.Itoa(int(*source.Lun))}, nil
	}
	if len(source.WWIDs) == 0 {
		return address, errors.New("fc: no fc disk information found: it needs targetWWNs and a lun, or wwids")
	}
	for i, wwid := range source.WWIDs {
		if !validWWID.MatchString(wwid) || len(wwid) > maxWWIDLength || wwid == blockDirName {
			return address, invalid(fmt.Sprintf("fc.wwids[%d]", i), wwid, "a WWID")
		}
		address.wwids = append(address.wwids, strings.ReplaceAll(wwid, " ", "_"))
	}
	return address, nil
}

func (a fcAddress) dir() string {
	if len(a.wwns) > 0 {
		return strings.Join(a.wwns, "-") + "-lun-" + a.lun
	}
	return strings.Join(a.wwids, "-")
}

// fcAddressOf reads a disk's directory. There is no record, which a kubelet would not remove.
func fcAddressOf(dir string) fcAddress {
	name := filepath.Base(dir)
	if match := fcDirPattern.FindStringSubmatch(name); match != nil {
		return fcAddress{wwns: strings.Split(strings.TrimSuffix(match[1], "-"), "-"), lun: match[2]}
	}
	// A hyphen may also be part of a WWID, so the whole name is tried first.
	return fcAddress{wwids: append([]string{name}, strings.Split(name, "-")...)}
}

func (fibreChannel) listDisks(parent string) ([]string, error) {
	dirs, err := dirlist.AtDepth(parent, 1)
	return slices.DeleteFunc(dirs, func(dir string) bool { return filepath.Base(dir) == blockDirName }), err
}

// fcPunctuation makes an id such as "[a b]:0" and a directory such as "a-b-lun-0" alike.
var fcPunctuation = strings.NewReplacer("]:", "-lun-", "[", "", "]", "", " ", "-", "_", "-")

func (fibreChannel) identifies(id, dir string) bool {
	return fcPunctuation.Replace(id) == fcPunctuation.Replace(filepath.Base(dir))
}

func (fc fibreChannel) connect(ctx context.Context, address fcAddress) (paths []device, _ error) {
	found := func() bool {
		paths = fc.host.working(fc.paths(address))
		return len(paths) > 0
	}
	// Without a map, the paths that the kernel knows may not be all.
	if found() && fc.host.mapOf(paths...) != "" {
		return paths, nil
	}
	scanErr := fc.rescan()
	if err := await(ctx, found); err != nil {
		return nil, err
	}
	if len(paths) == 0 {
		return nil, errors.Join(fmt.Errorf("no fc disk found for %s", address.dir()), scanErr)
	}
	return paths, nil
}

// rescan has the host's adapters look for new disks. iSCSI sessions are left out, or each
// would gain all LUNs of its target.
func (fc fibreChannel) rescan() (failure error) {
	for _, adapter := range fc.host.names("sys/class/scsi_host/*") {
		if !fc.host.exists("sys/class/iscsi_host", adapter) {
			failure = errors.Join(failure, fc.host.write("- - -", "sys/class/scsi_host", adapter, "scan"))
		}
	}
	return failure
}

func (fc fibreChannel) disconnect(ctx context.Context, dir string) error {
	return fc.host.remove(ctx, fc.paths(fcAddressOf(dir)))
}

func (fc fibreChannel) allDisks() []device { return fc.host.devices("sys/block/sd*") }

func (fc fibreChannel) paths(address fcAddress) (paths []device) {
	for _, wwid := range address.wwids {
		if paths := fc.pathsByWWID(wwid); len(paths) > 0 {
			return paths
		}
	}
	for _, target := range fc.host.names("sys/class/fc_transport/target*") {
		port := fc.host.read("sys/class/fc_transport", target, "port_name")
		if slices.ContainsFunc(address.wwns, func(wwn string) bool { return strings.EqualFold("0x"+wwn, port) }) {
			unit := strings.TrimPrefix(target, "target") + ":" + address.lun
			paths = append(paths, fc.host.devices("sys/bus/scsi/devices", unit, "block/*")...)
		}
	}
	return paths
}

// pathsByWWID follows udev's link, which leads to a map or to only one of the paths.
func (fc fibreChannel) pathsByWWID(wwid string) []device {
	node, err := filepath.EvalSymlinks(fc.host.path("dev/disk/by-id", "scsi-"+wwid))
	if err != nil {
		return nil
	}
	linked := device(filepath.Base(node))
	paths := slices.Concat(fc.host.pathsOf(linked), fc.host.sameDisk(linked, fc.allDisks()))
	return slices.Compact(slices.Sorted(slices.Values(paths)))
}

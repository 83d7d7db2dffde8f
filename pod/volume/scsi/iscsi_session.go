package scsi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
)

const (
	sessionClass    = "sys/class/iscsi_session"
	connectionClass = "sys/class/iscsi_connection"
	anyLUN          = "*"
)

// A session is the kernel's name for a login to one portal of a target, such as "session3".
// Sessions and their devices are read from sysfs, because udev's links lag behind.
type session string

func (h *host) sessions(iqn string) (sessions []session) {
	for _, name := range h.names(sessionClass, "session*") {
		if strings.EqualFold(h.read(sessionClass, name, "targetname"), iqn) {
			sessions = append(sessions, session(name))
		}
	}
	return sessions
}

// sessionsAt returns those with an address's target and interface, at any of the portals.
func (h *host) sessionsAt(a *iscsiAddress, portals ...string) []session {
	return slices.DeleteFunc(h.sessions(a.IQN), func(s session) bool {
		// A session that an adapter's firmware has made names no interface.
		if iface := h.read(sessionClass, string(s), "ifacename"); iface != a.Iface && iface != "" && iface != "(null)" {
			return true
		}
		return !slices.ContainsFunc(portals, func(portal string) bool { return h.isAt(s, portal) })
	})
}

// resolve returns the IP addresses of portals, without those that fail. The kernel knows a
// session by its address, so a session that was made by a name could not be found again.
func (h *host) resolve(ctx context.Context, portals []string) (resolved []string, failure error) {
	for _, portal := range portals {
		name, port, _ := net.SplitHostPort(portal)
		if net.ParseIP(name) == nil {
			addresses, err := h.lookUp(ctx, name)
			if err != nil {
				failure = errors.Join(failure, err)
				continue
			}
			portal = net.JoinHostPort(addresses[0], port)
		}
		if !slices.Contains(resolved, portal) {
			resolved = append(resolved, portal)
		}
	}
	return resolved, failure
}

// checkInitiator fails if the interface that was made for an initiatorName has a session under
// another. Inline volumes of different pods may have one name, and so one interface.
func (h *host) checkInitiator(a *iscsiAddress) error {
	if a.InitiatorName == "" {
		return nil
	}
	for _, s := range h.sessions(a.IQN) {
		if h.read(sessionClass, string(s), "ifacename") != a.Iface {
			continue
		}
		if name := h.read(sessionClass, string(s), "initiatorname"); name != "" && name != a.InitiatorName {
			return otherInitiatorError(a)
		}
	}
	return nil
}

func otherInitiatorError(a *iscsiAddress) error {
	return fmt.Errorf("interface %s is in use with another initiatorName", a.Iface)
}

// isAt knows a session both by the portal that it was made for, and by one that it was sent on to.
func (h *host) isAt(s session, portal string) bool {
	address, port, _ := net.SplitHostPort(portal)
	connection := "connection" + strings.TrimPrefix(string(s), "session") + ":0"
	return slices.ContainsFunc([]string{"persistent_", ""}, func(kind string) bool {
		return isSameAddress(h.read(connectionClass, connection, kind+"address"), address) && h.read(connectionClass, connection, kind+"port") == port
	})
}

func isSameAddress(a, b string) bool {
	ipA, errA := netip.ParseAddr(a)
	ipB, errB := netip.ParseAddr(b)
	if errA != nil || errB != nil {
		return strings.EqualFold(a, b)
	}
	return ipA == ipB
}

// lunsOf returns the sessions' devices for a LUN, or for anyLUN.
func (h *host) lunsOf(sessions []session, lun string) (paths []device) {
	for _, s := range sessions {
		paths = append(paths, h.devices(sessionClass, string(s), "device/target*/*:*:*:"+lun, "block/*")...)
	}
	return paths
}

// scan has the kernel look for one LUN. The target's others may be in use on other nodes.
func (h *host) scan(s session, lun string) error {
	dir, err := filepath.EvalSymlinks(h.path(sessionClass, string(s), "device"))
	if err != nil {
		return err
	}
	adapter, target := filepath.Base(filepath.Dir(dir)), cmp.Or(h.read(sessionClass, string(s), "target_id"), "0")
	return h.write("0 "+target+" "+lun, "sys/class/scsi_host", adapter, "scan")
}

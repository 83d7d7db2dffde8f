package scsi

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/utils/exec"
)

// Exit statuses of iscsiadm.
const (
	exitDatabase      = 6
	exitSessionExists = 15
	exitNotFound      = 21
)

const (
	ifaceNameKey     = "iface.iscsi_ifacename"
	initiatorNameKey = "iface.initiatorname"
)

// A record is the arguments that select an entry of iscsiadm's database. Each text from a pod
// is the argument of an option, so it can't be taken for one.
type record []string

func discoveryRecord(a *iscsiAddress, portal string) record {
	return record{"-m", "discoverydb", "-t", "sendtargets", "-p", portal, "-I", a.Iface}
}

func nodeRecord(a *iscsiAddress, portal string) record {
	return record{"-m", "node", "-p", portal, "-T", a.IQN, "-I", a.Iface}
}

func ifaceRecord(name string) record { return record{"-m", "iface", "-I", name} }

// A setting is one value in a record.
type setting struct{ key, value string }

func (h *host) iscsiadm(ctx context.Context, r record, args ...string) error {
	_, err := h.run(ctx, "iscsiadm", slices.Concat(r, args)...)
	return err
}

func (h *host) update(ctx context.Context, r record, settings ...setting) error {
	for _, s := range settings {
		if err := h.iscsiadm(ctx, r, "-o", "update", "-n", s.key, "-v", s.value); err != nil {
			return fmt.Errorf("setting %s: %w", s.key, err)
		}
	}
	return nil
}

// unlessExit drops the error of a program that has ended with one of the statuses.
func unlessExit(err error, statuses ...int) error {
	if exit, ok := errors.AsType[exec.ExitError](err); ok && slices.Contains(statuses, exit.ExitStatus()) {
		return nil
	}
	return err
}

// logIn follows [host.discover]. Either may return an error that quotes the credentials.
func (h *host) logIn(ctx context.Context, a *iscsiAddress, portal string, credentials chap) error {
	node := nodeRecord(a, portal)
	// After a reboot, the disk may be another node's.
	if err := h.update(ctx, node, append([]setting{{"node.startup", "manual"}}, credentials.session...)...); err != nil {
		return fmt.Errorf("iscsi: failed to update iscsi node to portal %s: %w", portal, err)
	}
	// An open-iscsi that lacks this shows all of the target's LUNs, which works too.
	_ = h.update(ctx, node, setting{"node.session.scan", "manual"})
	if err := unlessExit(h.iscsiadm(ctx, node, "--login"), exitSessionExists); err != nil {
		_ = h.iscsiadm(ctx, node, "-o", "delete") // The next attempt starts afresh, or the release deletes it.
		return fmt.Errorf("iscsi: failed to attach disk at portal %s: %w", portal, err)
	}
	return nil
}

func (h *host) discover(ctx context.Context, discovery record, credentials []setting) error {
	if err := h.iscsiadm(ctx, discovery, "-o", "new"); err != nil {
		return err
	}
	if err := h.update(ctx, discovery, credentials...); err != nil {
		return err
	}
	// Without "-o new", it would reset the records of the portal's other targets.
	return h.iscsiadm(ctx, discovery, "--discover", "-o", "new")
}

func (h *host) logOut(ctx context.Context, a *iscsiAddress, portal string) error {
	node := nodeRecord(a, portal)
	if len(h.sessionsAt(a, portal)) > 0 {
		if err := unlessExit(h.iscsiadm(ctx, node, "--logout"), exitNotFound); err != nil {
			return fmt.Errorf("iscsi: failed to detach disk at portal %s: %w", portal, err)
		}
	}
	// A portal's name selects the record of its address, whose session may be needed still.
	if err := unlessExit(unlessAbsent(h.iscsiadm(ctx, node, "-o", "delete")), exitSessionExists); err != nil {
		return fmt.Errorf("iscsi: failed to delete node record of portal %s: %w", portal, err)
	}
	return nil
}

// unlessAbsent drops the error of deleting a record that was never made. That may have been
// for lack of the interface, or of iscsiadm itself.
func unlessAbsent(err error) error {
	if errors.Is(err, exec.ErrExecutableNotFound) {
		return nil
	}
	return unlessExit(err, exitNotFound, exitDatabase)
}

// cloneIface copies the volume's interface, and gives the copy the initiator's name.
func (h *host) cloneIface(ctx context.Context, a *iscsiAddress) error {
	if existing, _ := h.showIface(ctx, a.Iface); existing[initiatorNameKey] == a.InitiatorName {
		return nil
	}
	original, err := h.showIface(ctx, a.InitIface)
	if err != nil {
		return fmt.Errorf("iscsi: could not read iface %s: %w", a.InitIface, err)
	}
	delete(original, ifaceNameKey)
	delete(original, initiatorNameKey)
	var settings []setting
	for _, key := range slices.Sorted(maps.Keys(original)) {
		settings = append(settings, setting{key, original[key]})
	}
	// The name comes last, because it is taken to mean that the copy is complete.
	settings = append(settings, setting{initiatorNameKey, a.InitiatorName})

	clone := ifaceRecord(a.Iface)
	if err = h.iscsiadm(ctx, clone, "-o", "new"); err == nil {
		err = h.update(ctx, clone, settings...)
	}
	if err != nil {
		return fmt.Errorf("iscsi: failed to clone iface %s as %s: %w", a.InitIface, a.Iface, err)
	}
	return nil
}

// showIface returns the settings of an interface that are not empty.
func (h *host) showIface(ctx context.Context, name string) (map[string]string, error) {
	output, err := h.run(ctx, "iscsiadm", append(ifaceRecord(name), "-o", "show")...)
	settings := map[string]string{}
	for line := range strings.Lines(output) {
		key, value, ok := strings.Cut(strings.TrimSpace(line), " = ")
		if ok && strings.HasPrefix(key, "iface.") && value != "<empty>" {
			settings[key] = value
		}
	}
	return settings, err
}

// deleteIface leaves an interface that has a session.
func (h *host) deleteIface(ctx context.Context, name string) error {
	if err := unlessExit(unlessAbsent(h.iscsiadm(ctx, ifaceRecord(name), "-o", "delete")), exitSessionExists); err != nil {
		return fmt.Errorf("iscsi: failed to delete iface %s: %w", name, err)
	}
	return nil
}

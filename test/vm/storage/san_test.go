//go:build e2e

package storage

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

const (
	// openTarget has LUNs 0 and 1 at two portals, for whoever has the session's password.
	openTarget = "iqn.2026-01.example:open"
	// privateTarget has LUNs 0 and 1 only for podInitiator. LUN 1 holds data in no known format.
	privateTarget = "iqn.2026-01.example:private"
	podInitiator  = "iqn.2026-01.example:pod"

	discoveryPassword = "discovery-sesame"
	sessionPassword   = "session-sesame"
)

// startInitiator runs what a host has for such disks. The kernel talks to iscsid only in the
// first network namespace, so the node's programs go there, as those of a kubelet in a container do.
const startInitiator = `
modprobe -a iscsi_tcp sd_mod dm_multipath dm_service_time scsi_dh_alua
mkdir -p /usr/local/sbin /run/lock /run/udev/rules.d
for program in iscsiadm multipath; do
	printf '#!/bin/sh\nexec nsenter --net=/proc/1/ns/net /sbin/%s "$@"\n' $program >/usr/local/sbin/$program
	chmod +x /usr/local/sbin/$program
done
for rules in 70-iscsi-network-interface 80-drivers 80-net-setup-link 99-systemd; do
	ln -sf /dev/null /run/udev/rules.d/$rules.rules
done
echo InitiatorName=iqn.2026-01.example:node >/etc/iscsi/initiatorname.iscsi
printf 'defaults {\n find_multipaths yes\n}\n' >/etc/multipath.conf
exec >/dev/console 2>&1
/lib/systemd/systemd-udevd --daemon --resolve-names=never
iscsid
multipathd`

// startTargets has the kernel serve files on the guest's loopback interface.
const startTargets = `
modprobe -a target_core_file iscsi_target_mod
mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
cd /sys/kernel/config/target
mkdir -p iscsi
printf seeker >iscsi/discovery_auth/userid
printf ` + discoveryPassword + ` >iscsi/discovery_auth/password
echo 1 >iscsi/discovery_auth/enforce_discovery_auth

open=iscsi/` + openTarget + `/tpgt_1 private=iscsi/` + privateTarget + `/tpgt_1
add_lun() { # group, number, name
	truncate -s 16M /tmp/$3.lun
	mkdir -p core/fileio_0/$3 $1/lun/lun_$2
	echo fd_dev_name=/tmp/$3.lun,fd_dev_size=16777216 >core/fileio_0/$3/control
	cat /proc/sys/kernel/random/uuid >core/fileio_0/$3/wwn/vpd_unit_serial
	echo 1 >core/fileio_0/$3/enable
	ln -s $PWD/core/fileio_0/$3 $1/lun/lun_$2/disk
}
echo precious >/tmp/unknown.lun
add_lun $open 0 files
add_lun $open 1 raw
add_lun $private 0 inline
add_lun $private 1 unknown

mkdir $open/np/127.0.0.1:3260 $open/np/127.0.0.2:3260 $private/np/127.0.0.1:3260
echo 1 >$open/attrib/generate_node_acls
echo 0 >$open/attrib/demo_mode_write_protect
printf user >$open/auth/userid
printf ` + sessionPassword + ` >$open/auth/password
echo 0 >$private/attrib/authentication
for lun in lun_0 lun_1; do
	mkdir -p $private/acls/` + podInitiator + `/$lun
	ln -s $PWD/$private/lun/$lun $private/acls/` + podInitiator + `/$lun/disk
done
echo 1 >$open/enable
echo 1 >$private/enable`

// startSAN gives the guest its targets, and one disk on an adapter, whose WWID it returns. The
// kernel has forgotten that disk, so it takes a scan to find it.
func startSAN(t *testing.T) (wwid string) {
	testbed.GuestShell(t, startInitiator)
	t.Cleanup(func() { testbed.GuestShell(t, "multipathd shutdown; iscsiadm -k 0; udevadm control --exit") })
	testbed.GuestShell(t, startTargets)
	testbed.GuestShell(t, "modprobe scsi_debug dev_size_mb=16")
	testbed.Eventually(t, "udev to name the adapter's disk", func(context.Context) error {
		links, _ := filepath.Glob("/dev/disk/by-id/scsi-3*")
		if len(links) == 0 {
			return errors.New("it has no link")
		}
		wwid = strings.TrimPrefix(filepath.Base(links[0]), "scsi-")
		return nil
	})
	testbed.GuestShell(t, "echo 1 >/sys/block/sda/device/delete")
	return wwid
}

func createCHAPSecret(t *testing.T, cluster *testbed.Cluster, name, password string) {
	testbed.Create(t, cluster.Client.CoreV1().Secrets(cluster.Namespace(t)), &v1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Type:       "kubernetes.io/iscsi-chap",
		StringData: map[string]string{
			"discovery.sendtargets.auth.username": "seeker", "discovery.sendtargets.auth.password": discoveryPassword,
			"node.session.auth.username": "user", "node.session.auth.password": password,
		},
	})
}

// flushOrphanedMaps waits for the kubelet's last logout. It flushes no raw disk's map before
// that, and multipathd keeps one that udev is reading when its last path goes.
func flushOrphanedMaps(t *testing.T) {
	t.Helper()
	testbed.Eventually(t, "the sessions to end, and their maps to be flushed", func(ctx context.Context) error {
		if sessions, _ := filepath.Glob("/sys/class/iscsi_session/*"); len(sessions) > 0 {
			return fmt.Errorf("there are %q", sessions)
		}
		if maps, _ := filepath.Glob("/sys/block/dm-*"); len(maps) > 0 {
			output, _ := exec.CommandContext(ctx, "multipath", "-F").CombinedOutput()
			return fmt.Errorf("there were %q, and multipath said %q", maps, output)
		}
		return nil
	})
}

// waitForDisks waits until the guest has so many sessions, SCSI disks and multipath maps.
func waitForDisks(t *testing.T, sessions, disks, maps int) {
	t.Helper()
	testbed.Eventually(t, fmt.Sprintf("%d sessions, %d disks and %d maps", sessions, disks, maps), func(context.Context) error {
		for pattern, want := range map[string]int{"/sys/class/iscsi_session/*": sessions, "/sys/block/sd*": disks, "/sys/block/dm-*": maps} {
			if got, _ := filepath.Glob(pattern); len(got) != want {
				return fmt.Errorf("there are %q", got)
			}
		}
		return nil
	})
}

package scsi

import (
	"os"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/volume"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestBadFieldsAreRefusedByName(t *testing.T) {
	bad := func(edit func(*v1.ISCSIVolumeSource)) volume.Spec { return iscsiVolume("a", edit) }
	for want, spec := range map[string]volume.Spec{
		`iscsi.targetPortal "--login"`:  bad(func(s *v1.ISCSIVolumeSource) { s.TargetPortal = "--login" }),
		`iscsi.targetPortal "../a:1"`:   bad(func(s *v1.ISCSIVolumeSource) { s.TargetPortal = "../a:1" }),
		`iscsi.targetPortal "::1%/../"`: bad(func(s *v1.ISCSIVolumeSource) { s.TargetPortal = "::1%/../" }),
		"iscsi.portals[1]":              bad(func(s *v1.ISCSIVolumeSource) { s.Portals = []string{"a", "a:3260,1"} }),
		"iscsi.iqn":                     bad(func(s *v1.ISCSIVolumeSource) { s.IQN += "/../.." }),
		`iscsi.iqn "iqn.aaa`:            bad(func(s *v1.ISCSIVolumeSource) { s.IQN = "iqn." + strings.Repeat("a", 220) }),
		`fc.wwids[0] "333`:              fcVolume(v1.FCVolumeSource{WWIDs: []string{strings.Repeat("3", 251)}}),
		"iscsi.lun":                     bad(func(s *v1.ISCSIVolumeSource) { s.Lun = -1 }),
		`iscsi.iscsiInterface "-o"`:     bad(func(s *v1.ISCSIVolumeSource) { s.ISCSIInterface = "-o" }),
		`iscsi.iscsiInterface "a/.."`:   bad(func(s *v1.ISCSIVolumeSource) { s.ISCSIInterface = "a/.." }),
		"iscsi.initiatorName":           bad(func(s *v1.ISCSIVolumeSource) { s.InitiatorName = new(testIQN + "\niface.mtu=1") }),
		"fit to name an interface":      bad(func(s *v1.ISCSIVolumeSource) { s.InitiatorName, s.TargetPortal = new(testIQN), strings.Repeat("a", 60) }),
		"too long to name a directory":  fcVolume(v1.FCVolumeSource{WWIDs: slices.Repeat([]string{strings.Repeat("3", 33)}, 8)}),
		`fsType "fuse.sh"`:              bad(func(s *v1.ISCSIVolumeSource) { s.FSType = "fuse.sh" }),
		`fsType "a/b"`:                  bad(func(s *v1.ISCSIVolumeSource) { s.FSType = "a/b" }),
		"fc.targetWWNs[0]":              fcVolume(v1.FCVolumeSource{TargetWWNs: []string{"*"}, Lun: new(int32(0))}),
		"needs an fc.lun":               fcVolume(v1.FCVolumeSource{TargetWWNs: []string{"500a0981891b8dc5"}}),
		`fc.wwids[0] ".."`:              fcVolume(v1.FCVolumeSource{WWIDs: []string{".."}}),
		`fc.wwids[1] "1/../../../sda"`:  fcVolume(v1.FCVolumeSource{WWIDs: []string{"1", "1/../../../sda"}}),
		`fc.wwids[0] "volumeDevices"`:   fcVolume(v1.FCVolumeSource{WWIDs: []string{"volumeDevices"}}),
		"no fc disk information found":  fcVolume(v1.FCVolumeSource{}),
	} {
		onRig(t, func(r *rig) {
			_, err := r.pluginFor(spec).SetUp(r.Context(), r.argsFor(spec))
			wantError(r, err, want)
			made, _ := os.ReadDir(r.opts.RootDir)
			check.Equal(r, "commands and files", len(r.takeCommands(""))+len(made), 0)
		})
	}
}

func TestNamesInTheNodeLeadToDirectories(t *testing.T) {
	at := func(portal string) volume.Spec {
		return iscsiVolume("a", func(s *v1.ISCSIVolumeSource) { s.TargetPortal = portal })
	}
	const lun = "-" + testIQN + "-lun-0"
	specs := map[string]volume.Spec{
		"iface-default/192.0.2.1:3260" + lun:     at("192.0.2.1"),
		"iface-default/192.0.2.1:860" + lun:      at("192.0.2.1:860"),
		"iface-default/[2001:db8::1]:860" + lun:  at("[2001:db8::1]:860"),
		"iface-default/[2001:db8::1]:3260" + lun: at("2001:db8::1"),
		"iface-default/iqn.example:3260" + lun:   at("iqn.example"),
		"500a0981891b8dc5-lun-2":                 fcVolume(v1.FCVolumeSource{TargetWWNs: []string{"500a0981891b8dc5"}, Lun: new(int32(2))}),
		"1ATA_disk-36001":                        fcVolume(v1.FCVolumeSource{WWIDs: []string{"1ATA disk", "36001"}}),
	}
	onRig(t, func(r *rig) {
		for want, spec := range specs {
			transport := r.pluginFor(spec).transport
			request, err := newRequest(transport, spec)
			check.Must(r, err)
			check.Equal(r, "the directory", request.dir, want)
			for dir := range specs {
				check.Equal(r, request.id+" means "+dir, transport.identifies(request.id, dir), dir == want)
			}
		}
	})
}

func TestOnlyStaticPodsNeedNoController(t *testing.T) {
	onRig(t, func(r *rig) {
		r.start()
		r.answer = func(string) (string, error) { return "", exitWith(exitDatabase) }
		spec := iscsiVolume("a", nil)
		_, err := r.pluginFor(spec).SetUp(r.Context(), r.argsFor(spec))
		wantError(r, err, "has not been attached")
		r.wantInUse(lun0Name)
		r.tearDown(spec)
		r.wantInUse()
		check.Equal(r, "commands", len(r.takeCommands("")), 0)

		spec.Pod.Annotations = map[string]string{nodekit.SourceAnnotation: string(nodekit.SourceFile)}
		_, err = r.pluginFor(spec).SetUp(r.Context(), r.argsFor(spec))
		wantError(r, err, "failed to sendtargets")
	})
}

// claimed returns the first of a pod's volumes, which all name one claim.
func claimed(pod string, readOnly ...bool) volume.Spec {
	spec := inline(pod, v1.VolumeSource{})
	for _, readOnly := range readOnly {
		claim := &v1.PersistentVolumeClaimVolumeSource{ClaimName: "data", ReadOnly: readOnly}
		spec.Pod.Spec.Volumes = append(spec.Pod.Spec.Volumes, v1.Volume{VolumeSource: v1.VolumeSource{PersistentVolumeClaim: claim}})
	}
	spec.Volume, spec.PersistentVolume = &spec.Pod.Spec.Volumes[0], &v1.PersistentVolume{}
	spec.PersistentVolume.Spec.ISCSI = &v1.ISCSIPersistentVolumeSource{TargetPortal: "192.0.2.1", IQN: testIQN}
	return spec
}

func TestWhatMakesAClaimReadOnly(t *testing.T) {
	isReadOnly := func(spec volume.Spec) bool {
		request, err := newRequest(&iscsi{}, spec)
		check.Must(t, err)
		return request.readOnly
	}
	check.Equal(t, "a reader", isReadOnly(claimed("a", true)), true)
	check.Equal(t, "a reader that also writes", isReadOnly(claimed("a", true, false)), false)
	byOption, bySource := claimed("a", false), claimed("a", false)
	byOption.PersistentVolume.Spec.MountOptions = []string{"noatime,ro"}
	bySource.PersistentVolume.Spec.ISCSI.ReadOnly = true
	check.Equal(t, "by a mount option", isReadOnly(byOption), true)
	check.Equal(t, "by the source", isReadOnly(bySource), true)
}

func TestReadWriteOncePod(t *testing.T) {
	onRig(t, func(r *rig) {
		a, b := claimed("a", false), claimed("b", false)
		a.PersistentVolume.Spec.AccessModes = []v1.PersistentVolumeAccessMode{v1.ReadWriteOncePod}
		r.mustConnect(a, "sd1-0")
		_, err := r.tryConnect(b)
		wantError(r, err, "already in use by another pod")
		r.tearDown(a)
		r.mustConnect(b, "sd1-0")
	})
}

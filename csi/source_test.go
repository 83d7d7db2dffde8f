package csi

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

var bothModes = []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent, storagev1.VolumeLifecycleEphemeral}

func TestAccessModes(t *testing.T) {
	type row struct {
		mode        v1.PersistentVolumeAccessMode
		multiWriter bool
		want        string
	}
	forEach(t, map[string]row{
		"ROX":             {v1.ReadOnlyMany, true, "MULTI_NODE_READER_ONLY"},
		"RWX":             {v1.ReadWriteMany, true, "MULTI_NODE_MULTI_WRITER"},
		"RWO":             {v1.ReadWriteOnce, true, "SINGLE_NODE_MULTI_WRITER"},
		"RWOP":            {v1.ReadWriteOncePod, true, "SINGLE_NODE_SINGLE_WRITER"},
		"RWO, old driver": {v1.ReadWriteOnce, false, "SINGLE_NODE_WRITER"},
		"RWOP, the same":  {v1.ReadWriteOncePod, false, "SINGLE_NODE_WRITER"},
	}, func(b *bed, c row) {
		if c.multiWriter {
			b.driver.offer(csiapi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER)
		}
		b.start()
		pv := b.newPV("disk", c.mode)
		pv.Spec.AccessModes = append(pv.Spec.AccessModes, v1.ReadWriteMany) // Only the first counts.
		b.mustPublish(newPod("a"), pv)
		b.equal("staged as", b.driver.lastStage().VolumeCapability.AccessMode.Mode.String(), c.want)
		b.equal("published as", b.driver.lastPublish().VolumeCapability.AccessMode.Mode.String(), c.want)
	})
}

func TestFSGroup(t *testing.T) {
	type row struct {
		policy             storagev1.FSGroupPolicy
		mode               v1.PersistentVolumeAccessMode
		fsType             string
		readOnly, byDriver bool
		applied            bool
	}
	forEach(t, map[string]row{
		"default":             {mode: v1.ReadWriteOnce, fsType: "ext4", applied: true},
		"default, one pod":    {mode: v1.ReadWriteOncePod, fsType: "ext4", applied: true},
		"default, shared":     {mode: v1.ReadWriteMany, fsType: "ext4"},
		"default, no type":    {mode: v1.ReadWriteOnce},
		"File":                {policy: "File", mode: v1.ReadWriteMany, applied: true},
		"File, read-only":     {policy: "File", mode: v1.ReadWriteOnce, readOnly: true},
		"File, by the driver": {policy: "File", mode: v1.ReadWriteOnce, byDriver: true},
		"None":                {policy: "None", mode: v1.ReadWriteOnce, fsType: "ext4"},
	}, func(b *bed, c row) {
		var wantGroup string
		if c.byDriver {
			b.driver.offer(csiapi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP)
			wantGroup = strconv.Itoa(os.Getgid())
		}
		b.spec.FSGroupPolicy = &c.policy
		b.start()
		pod, pv := newPod("a"), b.newPV("disk", c.mode)
		pod.Spec.SecurityContext.FSGroup = new(int64(os.Getgid()))
		pod.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = c.readOnly
		pv.Spec.CSI.FSType = c.fsType

		info, err := os.Stat(filepath.Join(b.mustPublish(pod, pv).Path, marker))
		b.must(err)
		b.equal("the group can write", info.Mode()&0o020 != 0, c.applied)
		b.equal("the driver's group", b.driver.lastPublish().VolumeCapability.GetMount().VolumeMountGroup, wantGroup)
		b.equal("read-only", b.driver.lastPublish().Readonly, c.readOnly)
	})
}

func TestAnInlineVolumeIsOnlyPublished(t *testing.T) {
	onBed(t, func(b *bed) {
		b.spec = storagev1.CSIDriverSpec{VolumeLifecycleModes: bothModes, PodInfoOnMount: new(true)}
		b.start()
		b.mustPublish(newInlinePod("a"), nil)
		b.wantInUse()
		request := b.driver.lastPublish()
		b.equal("handle", request.VolumeId, "csi-"+hash("adata"))
		b.equal("staging path", request.StagingTargetPath, "")
		b.equal("context", request.VolumeContext, map[string]string{
			"csi.storage.k8s.io/pod.name":            "a",
			"csi.storage.k8s.io/pod.namespace":       "shop",
			"csi.storage.k8s.io/pod.uid":             "a",
			"csi.storage.k8s.io/serviceAccount.name": "robot",
			"csi.storage.k8s.io/ephemeral":           "true",
		})
		b.stop()
		b.start()
		b.mustUnpublish("a")
		b.wantCalls(publish, unpublish)
		b.wantNoFiles()
	})
}

func TestBadVolumesReachNoDriver(t *testing.T) {
	onBed(t, func(b *bed) {
		b.start()
		b.wantError(b.tryPublish(newInlinePod("a"), nil), `volume mode "Ephemeral" not supported`)
		pv := b.newPV("disk", v1.ReadWriteOnce)
		pv.Spec.CSI.VolumeHandle = ""
		b.wantError(b.tryPublish(newPod("b"), pv), "volumeHandle is empty")
		pv.Spec.CSI.Driver = "../elsewhere"
		b.wantError(b.tryPublish(newPod("b"), pv), "must be a DNS name")
		b.wantCalls()
		b.wantNoFiles()
	})
}

func TestInTreeSourcesGoToTheirDrivers(t *testing.T) {
	forEach(t, map[string]bool{"claim": false, "inline": true}, func(b *bed, inline bool) {
		b.driver.plugin.Name = "ebs.csi.aws.com"
		b.start()
		disk := &v1.AWSElasticBlockStoreVolumeSource{VolumeID: "aws://zone/vol-1", FSType: "xfs"}
		pod, pv, wantName := newPod("a"), b.newPV("disk", v1.ReadWriteOnce), "disk"
		pv.Spec.PersistentVolumeSource = v1.PersistentVolumeSource{AWSElasticBlockStore: disk}
		if inline {
			pod.Spec.Volumes[0].VolumeSource = v1.VolumeSource{AWSElasticBlockStore: disk}
			pv, wantName = nil, "ebs.csi.aws.com-vol-1"
		}
		b.equal("provided", b.Provides(&pod.Spec.Volumes[0], pv), true)
		b.equal("NFS is provided", b.Provides(&v1.Volume{VolumeSource: v1.VolumeSource{NFS: &v1.NFSVolumeSource{}}}, nil), false)
		b.equal("name", b.mustPublish(pod, pv).Name, wantName)
		b.wantInUse("vol-1")
		b.equal("type", b.driver.lastStage().VolumeCapability.GetMount().FsType, "xfs")
	})
}

func TestInlineVSphereVolumeKeepsItsPolicy(t *testing.T) {
	source := v1.VolumeSource{VsphereVolume: &v1.VsphereVirtualDiskVolumeSource{VolumePath: "[store] d.vmdk", StoragePolicyName: "gold"}}
	pv, err := asCSI(t.Context(), "ns", &v1.Volume{VolumeSource: source}, nil)
	check.Must(t, err)
	check.Equal(t, "the attributes", pv.Spec.CSI.VolumeAttributes, map[string]string{"storagepolicyname": "gold"})
}

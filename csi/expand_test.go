package csi

import (
	"testing"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// startExpanding returns a volume of a driver that can expand.
func (b *bed) startExpanding(mode v1.PersistentVolumeAccessMode) *v1.PersistentVolume {
	b.driver.offer(csiapi.NodeServiceCapability_RPC_EXPAND_VOLUME)
	b.start()
	return b.newPV("disk", mode)
}

func (b *bed) claim() *v1.PersistentVolumeClaim {
	claim, err := b.client.CoreV1().PersistentVolumeClaims("shop").Get(b.Context(), "disk", metav1.GetOptions{})
	b.must(err)
	return claim
}

// grow takes a volume to two bytes, as the resizer does.
func (b *bed) grow(pv *v1.PersistentVolume, state v1.ClaimResourceStatus) {
	pv, claim := pv.DeepCopy(), b.claim()
	pv.Spec.Capacity = sized(2)
	pv.Spec.CSI.NodeExpandSecretRef = b.newSecret("expand", "hush")
	claim.Status.Conditions = []v1.PersistentVolumeClaimCondition{{Type: v1.PersistentVolumeClaimFileSystemResizePending}}
	if state != "" {
		claim.Status.AllocatedResourceStatuses = map[v1.ResourceName]v1.ClaimResourceStatus{v1.ResourceStorage: state}
	}
	b.put(pv)
	b.put(claim)
}

func TestExpansion(t *testing.T) {
	type row struct {
		from   v1.ClaimResourceStatus
		answer codes.Code
		// These are the claim's afterwards.
		to        v1.ClaimResourceStatus
		size      int64
		condition v1.PersistentVolumeClaimConditionType
	}
	forEach(t, map[string]row{
		"pending":        {"NodeResizePending", codes.OK, "", 2, ""},
		"interrupted":    {"NodeResizeInProgress", codes.OK, "", 2, ""},
		"an old resizer": {"", codes.OK, "", 2, ""},
		"too early":      {"ControllerResizeInProgress", codes.OK, "ControllerResizeInProgress", 1, "FileSystemResizePending"},
		"in doubt":       {"NodeResizePending", codes.Unavailable, "NodeResizeInProgress", 1, "FileSystemResizePending"},
		"only offline":   {"NodeResizePending", codes.FailedPrecondition, "NodeResizeInProgress", 1, "FileSystemResizePending"},
		"failed":         {"NodeResizePending", codes.Internal, "NodeResizeInProgress", 1, "NodeResizeError"},
		"infeasible":     {"NodeResizePending", codes.OutOfRange, "NodeResizeInfeasible", 1, "NodeResizeError"},
	}, func(b *bed, c row) {
		b.driver.answer(expand, c.answer)
		pv := b.startExpanding(v1.ReadWriteOnce)
		b.mustPublish(newPod("a"), pv)
		b.grow(pv, c.from)
		pass(time.Minute)

		status := b.claim().Status
		var lastCondition v1.PersistentVolumeClaimConditionType
		for _, condition := range status.Conditions {
			lastCondition = condition.Type
		}
		b.equal("state", status.AllocatedResourceStatuses[v1.ResourceStorage], c.to)
		b.equal("size", status.Capacity.Storage().Value(), c.size)
		b.equal("condition", lastCondition, c.condition)
		if c.answer != codes.OK {
			b.wantEvent("VolumeResizeFailed")
		}
		b.mustPublish(newPod("b"), pv) // A volume of the old size is better than none.
	})
}

func TestAVolumeIsExpandedBeforeItsUse(t *testing.T) {
	onBed(t, func(b *bed) {
		pv := b.startExpanding(v1.ReadWriteOnce)
		b.grow(pv, "NodeResizePending")
		reader := newPod("reader")
		reader.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = true
		b.mustPublish(reader, pv)
		pass(time.Minute)
		b.wantCalls(stage, publish)

		path := b.mustPublish(newPod("a"), pv).Path
		b.wantCalls(publish, expand)
		b.wantEvent("FileSystemResizeSuccessful")
		r := last[csiapi.NodeExpandVolumeRequest](b.driver, expand)
		b.equal("request", []any{r.VolumePath, r.StagingTargetPath, r.CapacityRange.RequiredBytes, r.Secrets["expand"]},
			[]any{path, b.driver.lastStage().StagingTargetPath, int64(2), "hush"})
	})
}

func TestASharedVolumeIsExpandedOnEveryNode(t *testing.T) {
	type row struct {
		mode        v1.PersistentVolumeAccessMode
		annotations map[string]string
		want        []step
	}
	forEach(t, map[string]row{
		"shared":       {v1.ReadWriteMany, nil, []step{stage, publish, expand}},
		"not required": {v1.ReadWriteMany, map[string]string{"volume.kubernetes.io/node-expansion-not-required": "true"}, []step{stage, publish}},
		"not shared":   {v1.ReadWriteOnce, nil, []step{stage, publish}},
	}, func(b *bed, c row) {
		pv := b.startExpanding(c.mode)
		b.mustPublish(newPod("a"), pv)
		claim := b.claim()
		claim.Annotations, claim.Status.Capacity = c.annotations, sized(2)
		b.put(claim)
		pass(5 * time.Minute)
		b.wantCalls(c.want...)
	})
}

func TestExpansionOutlastsAPodThatNeverGotTheVolume(t *testing.T) {
	onBed(t, func(b *bed) {
		pv := b.startExpanding(v1.ReadWriteOnce)
		b.mustPublish(newPod("a"), pv)
		b.node.edit(func(*v1.Node) { b.node.stalled = true })
		b.wantError(b.tryPublish(newPod("b"), pv), "has not been attached")
		b.mustUnpublish("b")
		b.node.edit(func(*v1.Node) { b.node.stalled = false })
		b.grow(pv, "NodeResizePending")
		pass(time.Minute)
		b.wantCalls(stage, publish, expand)
	})
}

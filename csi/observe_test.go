package csi

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
)

// journal is an observer that notes the end of each operation on a volume.
type journal struct {
	mu            sync.Mutex
	lines, errors []string
}

func (*journal) Begin(ctx context.Context, _ nodekit.Operation) context.Context { return ctx }

func (j *journal) End(_ context.Context, op nodekit.Operation, result nodekit.OperationResult) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if op.Subject != "" && op.Name != "AwaitAttachment" {
		j.lines = append(j.lines, fmt.Sprint(op.Kind, " ", op.Name, " ", op.Subject, " ", op.Provider, " ", status.Code(result.Err)))
		j.errors = append(j.errors, fmt.Sprint(result.Err))
	}
}

func TestObserverSeesJobsAndCallsButNoSecret(t *testing.T) {
	onBed(t, func(b *bed) {
		var j journal
		b.options.Observer = &j
		b.start()
		plugin := "kubernetes.io/csi:" + driverName
		pv := b.newPV("disk", v1.ReadWriteOnce)
		pv.Spec.CSI.NodeStageSecretRef = b.newSecret("stage", "hush")
		b.driver.answer(stage, codes.Unavailable)
		b.wantError(b.tryPublish(newPod("a"), pv), "[redacted]")
		wanted, setUp := b.CountVolumes()
		b.equal("counts while staging fails", []int{wanted[plugin], setUp[plugin]}, []int{1, 0})

		b.driver.answer(stage, codes.OK)
		pass(aWhile)
		wanted, setUp = b.CountVolumes()
		b.equal("counts", []int{wanted[plugin], setUp[plugin]}, []int{1, 1})

		j.mu.Lock()
		defer j.mu.Unlock()
		b.equal("operations", j.lines, []string{
			"CSI NodeStageVolume disk " + driverName + " Unavailable",
			"Volume Stage disk " + plugin + " Unknown",
			"CSI NodeStageVolume disk " + driverName + " OK",
			"Volume Stage disk " + plugin + " OK",
			"CSI NodePublishVolume disk " + driverName + " OK",
			"Volume SetUp disk " + plugin + " OK",
		})
		if told := fmt.Sprint(j.errors); strings.Contains(told, "hush") {
			b.Errorf("a secret has leaked: %s", told)
		}
	})
}

package csi

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/redact"
)

// attachErrorChecks spaces out the looks at why an attachment is slow. A node may not watch one.
var attachErrorChecks = backoff.Policy{Initial: 2 * time.Second, Max: 30 * time.Second}

func (m *Manager) attachmentName(id volumeID) string {
	return "csi-" + hash(id.handle+id.driver+m.nodeName)
}

// awaitAttachment is the node's half of a lock against detaching. The controller detaches
// nothing that is in volumesInUse, so a volume is safe once one Node lists it both there
// and as attached.
func (m *Manager) awaitAttachment(ctx context.Context, v *volume, j job) error {
	name := v.uniqueName()
	isLocked := func(node *v1.Node) bool {
		return slices.Contains(node.Status.VolumesInUse, name) && isAttached(node, name)
	}
	for delay := attachErrorChecks.Initial; ; delay = attachErrorChecks.Next(delay) {
		wait, cancel := context.WithTimeout(ctx, delay)
		err := m.node.Await(wait, isLocked)
		cancel()
		if err == nil {
			return m.readAttachment(ctx, v)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err := m.checkAttachError(ctx, v, j.driver); err != nil {
			return err
		}
	}
}

func isAttached(node *v1.Node, name v1.UniqueVolumeName) bool {
	return slices.ContainsFunc(node.Status.VolumesAttached, func(a v1.AttachedVolume) bool { return a.Name == name })
}

// readAttachment confirms what the Node says, and keeps what the driver's controller has to tell.
func (m *Manager) readAttachment(ctx context.Context, v *volume) error {
	name := m.attachmentName(v.volumeID)
	attachment, err := get(ctx, m.storage.VolumeAttachments().Get, name)
	switch {
	case err != nil:
		return fmt.Errorf("reading VolumeAttachment %s: %w", name, err)
	case attachment.DeletionTimestamp != nil:
		return fmt.Errorf("CSI driver %s is detaching the volume: VolumeAttachment %s is being deleted", v.driver, name)
	case !attachment.Status.Attached:
		return fmt.Errorf("CSI driver %s has not attached the volume, says VolumeAttachment %s", v.driver, name)
	}
	if !maps.Equal(v.publishContext, attachment.Status.AttachmentMetadata) {
		// It was attached anew, and may be another device now.
		m.change(func() {
			if v.staged == done {
				v.staged = uncertain
			}
		})
	}
	v.publishContext = attachment.Status.AttachmentMetadata
	return nil
}

// checkAttachError returns the error that the driver's controller has reported, if any.
func (m *Manager) checkAttachError(ctx context.Context, v *volume, driver session) error {
	attachment, err := get(ctx, m.storage.VolumeAttachments().Get, m.attachmentName(v.volumeID))
	if err != nil || attachment.Status.Attached || attachment.Status.AttachError == nil {
		return nil // There may be no attachment yet.
	}
	failure := attachment.Status.AttachError
	if exceedsLimit(failure) && driver.spec.NodeAllocatableUpdatePeriodSeconds != nil {
		m.failWaitingPods(v)
	}
	return fmt.Errorf("CSI driver %s could not attach the volume: %s", v.driver, redact.Message(failure.Message, nil))
}

func exceedsLimit(failure *storagev1.VolumeError) bool {
	return codes.Code(ptr.Deref(failure.ErrorCode, 0)) == codes.ResourceExhausted
}

// failWaitingPods corrects the node's limit of attachments, and fails the pods that the
// scheduler placed by the old one.
func (m *Manager) failWaitingPods(v *volume) {
	var waiting []types.UID
	m.change(func() {
		m.askForLimit(v.driver)
		for _, p := range v.publications {
			if p.intent == wanted && p.published == undone {
				waiting = append(waiting, p.pod)
			}
		}
	})
	if m.opts.EndPod == nil {
		return
	}
	why := nodekit.Termination{Reason: "VolumeAttachmentLimitExceeded", Message: "The node has reached its limit of attached volumes for CSI driver " + v.driver + "."}
	for _, pod := range waiting {
		// If this fails, the next check of the attachment tries again.
		m.tasks.Go(func(ctx context.Context) { _ = m.opts.EndPod(ctx, pod, why) })
	}
}

package csi

import (
	"context"
	"sync"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
)

// fakeNode is the Node's writer, and a controller that at once attaches all that is in use.
type fakeNode struct {
	mu      sync.Mutex
	node    *v1.Node
	changed chan struct{}
	amend   func(*v1.Node)
	// stalled keeps the controller from attaching, and attachError says why.
	stalled     bool
	attachError *storagev1.VolumeError
	device      string
}

func newFakeNode(client *fake.Clientset) *fakeNode {
	n := &fakeNode{node: &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: nodeName, UID: "present"}}, changed: make(chan struct{}), device: "sda"}
	client.PrependReactor("get", "volumeattachments", n.getAttachment)
	return n
}

func (n *fakeNode) Node() *v1.Node {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.node
}

func (n *fakeNode) Wake() { n.edit(func(*v1.Node) {}) }

// edit may also change the controller's fields.
func (n *fakeNode) edit(edit func(*v1.Node)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.node = n.node.DeepCopy()
	edit(n.node)
	if n.amend != nil {
		n.amend(n.node)
	}
	n.node.Status.VolumesAttached = nil
	for _, name := range n.node.Status.VolumesInUse {
		if !n.stalled {
			n.node.Status.VolumesAttached = append(n.node.Status.VolumesAttached, v1.AttachedVolume{Name: name})
		}
	}
	close(n.changed)
	n.changed = make(chan struct{})
}

func (n *fakeNode) Await(ctx context.Context, condition func(*v1.Node) bool) error {
	for n.Wake(); ; {
		n.mu.Lock()
		node, changed := n.node, n.changed
		n.mu.Unlock()
		if condition(node) {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (n *fakeNode) getAttachment(action clienttesting.Action) (bool, runtime.Object, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	name := action.(clienttesting.GetAction).GetName()
	for _, id := range listedVolumes(n.node) {
		if name == "csi-"+hash(id.handle+id.driver+nodeName) {
			return true, &storagev1.VolumeAttachment{
				ObjectMeta: metav1.ObjectMeta{Name: name},
				Spec:       storagev1.VolumeAttachmentSpec{Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &id.handle}},
				Status:     storagev1.VolumeAttachmentStatus{Attached: !n.stalled, AttachError: n.attachError, AttachmentMetadata: map[string]string{"device": n.device}},
			}, nil
		}
	}
	return true, nil, apierrors.NewNotFound(action.GetResource().GroupResource(), name)
}

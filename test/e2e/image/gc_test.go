//go:build e2e

package image

import (
	"context"
	"errors"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/pod/image"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

const movedTag = "nodekit.test/moved:1"

// nodeWithGarbage runs a pod, and then moves the tag of its image to one that nothing uses.
func nodeWithGarbage(t *testing.T, version testbed.Containerd) (node *testbed.Node, usedID string) {
	node = stoppedNode(t, "{}", testbed.NodeOptions{Containerd: version})
	node.Runtime.Import(t, edition(movedTag, "used"))
	usedID = imageID(t, node.Runtime, movedTag)
	node.StartAgent(t)
	node.WaitReady(t)
	spec := testbed.NewPod("user", testbed.Idle("main"))
	spec.Spec.Containers[0].Image, spec.Spec.Containers[0].ImagePullPolicy = movedTag, v1.PullNever
	node.CreatePod(t, spec).WaitReady(t)
	node.Runtime.Import(t, edition(movedTag, "unused"))
	return node, usedID
}

func waitRemoved(t *testing.T, runtime *testbed.Runtime, images ...string) {
	t.Helper()
	for _, name := range images {
		testbed.Eventually(t, name+" to be removed", func(context.Context) error {
			if imageID(t, runtime, name) != "" {
				return errors.New("the runtime has it")
			}
			return nil
		})
	}
}

func expectKept(t *testing.T, runtime *testbed.Runtime, images ...string) {
	t.Helper()
	for _, name := range images {
		if imageID(t, runtime, name) == "" {
			t.Errorf("%s was removed", name)
		}
	}
}

// An agent collects when it starts, and any disk is 1% full.
func TestCollectionByThreshold(t *testing.T) {
	testbed.DiffersFromKubelet(t, "its first collection fails for want of statistics, and its next is five minutes later")
	t.Parallel()
	node, usedID := nodeWithGarbage(t, testbed.Containerd2)
	node.StopAgent(t)
	node.Configure(t, func(c *kubeletconfig.KubeletConfiguration) {
		c.ImageGCHighThresholdPercent, c.ImageGCLowThresholdPercent = new(int32(1)), new(int32(0))
	})
	node.Flags = append(node.Flags, "--minimum-image-ttl-duration=0") // In the file, 0 means the default.
	node.StartAgent(t)

	// The event follows the last removal.
	testbed.Eventually(t, "an event about the space that could not be freed", func(context.Context) error {
		if node.Cluster.Kubectl(t, "get", "events", "--all-namespaces", "--output=name", "--field-selector=reason=FreeDiskSpaceFailed,involvedObject.name="+node.Name) == "" {
			return errors.New("there is none")
		}
		return nil
	})
	waitRemoved(t, node.Runtime, movedTag, testbed.BusyboxImage, testbed.OtherBusyboxImage)
	expectKept(t, node.Runtime, usedID, testbed.PauseImage)
}

// An agent's period is five minutes, so this test has a manager of its own beside it.
func TestCollectionByAge(t *testing.T) {
	t.Parallel()
	for _, version := range []testbed.Containerd{testbed.Containerd2, testbed.Containerd16} {
		t.Run("containerd "+string(version), func(t *testing.T) {
			t.Parallel()
			node, usedID := nodeWithGarbage(t, version)
			client, err := criclient.New(node.Runtime.Endpoint, criclient.Options{})
			check.Must(t, err)
			defer client.Close()
			manager, err := image.New("node", client, image.Options{GC: image.GCPolicy{MaxAge: time.Second, Interval: 200 * time.Millisecond}})
			check.Must(t, err)
			ctx, cancel := context.WithCancel(t.Context())
			done := make(chan error, 1)
			go func() { done <- manager.Run(ctx) }()

			waitRemoved(t, node.Runtime, movedTag, testbed.BusyboxImage, testbed.OtherBusyboxImage)
			cancel()
			check.Must(t, <-done)
			_, err = manager.ReclaimUnused(t.Context())
			check.Must(t, err)
			expectKept(t, node.Runtime, usedID, testbed.PauseImage)
		})
	}
}

package podwatch

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestWatchersShareOneEncodingOfEachChange(t *testing.T) {
	var l life
	// send returns the address of the pod's bytes, as they are handed to a watcher's connection.
	send := func(revision uint64) *byte {
		pod, err := l.encode(&nodekit.PodSnapshot{Pod: &v1.Pod{}, Revision: revision})
		check.Must(t, err)
		buffers, err := newCodec().Marshal(&wireEvent{Modified, pod})
		check.Must(t, err)
		return &buffers[len(buffers)-1].ReadOnlyData()[0]
	}
	first := send(1)
	check.Equal(t, "a second watcher shares it", send(1) == first, true)
	second := send(2)
	check.Equal(t, "the next change shares it", second == first, false)
	send(1)
	check.Equal(t, "the next is still shared after a late watcher", send(2) == second, true)
}

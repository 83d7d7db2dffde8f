package memorymanager

import (
	"bytes"
	"os"
	"testing"

	"github.com/nodekit/nodekit"
)

// The sample is as kubelet 1.34.3 wrote it.
func TestKubeletsFileIsReadAndWrittenAlike(t *testing.T) {
	sample, err := os.ReadFile("testdata/memory_manager_state")
	if err != nil {
		t.Fatal(err)
	}
	pods, err := decodeGrants(sample)
	if err != nil {
		t.Fatal(err)
	}
	l := ledger{pods: pods, machine: &machine{
		nodes:    nodekit.NUMANode(0),
		total:    map[int]amounts{0: {"memory": 25273536512, "hugepages-1Gi": 0, "hugepages-2Mi": 0}},
		reserved: map[int]amounts{0: {"memory": 110 << 20}},
	}}
	if written := l.encode(); !bytes.Equal(written, sample) {
		t.Errorf("it would be written as\n%s\nwant\n%s", written, sample)
	}
}

//go:build e2e

package contention

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestObjectsMatchTheirSource(t *testing.T) {
	dir := t.TempDir()
	if output, err := exec.Command("bpf/generate", dir).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	for _, name := range []string{"runqueue_x86_bpfel.o", "runqueue_x86_bpfel.go", "runqueue_arm64_bpfel.o", "runqueue_arm64_bpfel.go"} {
		fresh, err := os.ReadFile(filepath.Join(dir, name))
		check.Must(t, err)
		if committed, err := os.ReadFile(name); err != nil || !bytes.Equal(committed, fresh) {
			t.Errorf("%s is not what bpf/runqueue.c compiles to: run 'go generate ./node/contention'", name)
		}
	}
}

package poddir

import (
	"path/filepath"
	"testing"

	"k8s.io/apimachinery/pkg/types"
)

func TestPath(t *testing.T) {
	if got, err := Path("root", "..1-a"); got != filepath.Join("root", "pods", "..1-a") || err != nil {
		t.Errorf("Path = %q, %v", got, err)
	}
	for _, uid := range []types.UID{"", ".", "..", "../a", "a/..", "a/b", "/a", `a\b`, "a\x00"} {
		if got, err := Path("root", uid); err == nil {
			t.Errorf("the UID %q gets the directory %q", uid, got)
		}
	}
}

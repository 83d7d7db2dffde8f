package source

import (
	"os"
	"testing"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestOpenFileWaitsForItsWriter(t *testing.T) {
	r, path := startWithWeb(t)
	file, err := os.Create(path)
	check.Must(t, err)
	_, err = file.WriteString(podText("web", "two"))
	check.Must(t, err)
	r.expect("still open for writing")
	check.Must(t, file.Close())
	r.expect("-web one", "+web two")
}

package source

import (
	"os"
	"testing"
)

func TestOpenFileWaitsForItsWriter(t *testing.T) {
	r, path := startWithWeb(t)
	file, err := os.Create(path)
	must(t, err)
	_, err = file.WriteString(podText("web", "two"))
	must(t, err)
	r.expect("still open for writing")
	must(t, file.Close())
	r.expect("-web one", "+web two")
}

package criclient_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestRuntimePID(t *testing.T) {
	runtime := critest.Start(critest.Options{})
	defer runtime.Close()
	for _, socket := range []struct {
		network, address string
		want             int
	}{
		{"unix", filepath.Join(t.TempDir(), "cri"), os.Getpid()},
		{"tcp", "127.0.0.1:0", 0},
	} {
		endpoint, err := runtime.Listen(socket.network, socket.address)
		check.Must(t, err)
		client, err := criclient.New(endpoint, criclient.Options{})
		check.Must(t, err)
		check.Equal(t, "the process before there is a connection", client.RuntimePID(), 0)
		check.Must(t, client.WaitUntilUp(t.Context()))
		check.Equal(t, "the process over "+socket.network, client.RuntimePID(), socket.want)
		check.Must(t, client.Close())
	}
}

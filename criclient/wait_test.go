package criclient_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"

	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestWaitUntilUpSaysWhatItWaitedFor(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "absent")
	client, err := criclient.New(socket, criclient.Options{})
	check.Must(t, err)
	defer client.Close()
	// The wait logs its first failure.
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	err = client.WaitUntilUp(logr.NewContext(ctx, funcr.New(func(_, _ string) { cancel() }, funcr.Options{})))

	check.Equal(t, "whether it wraps the context's error", errors.Is(err, context.Canceled), true)
	check.Contains(t, "the error", fmt.Sprint(err), socket)
	check.Contains(t, "the error", fmt.Sprint(err), "no such file")
}

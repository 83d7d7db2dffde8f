package deviceplugin

import (
	"testing"

	"google.golang.org/grpc/test/bufconn"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestDeadSocketIsUnhealthy(t *testing.T) {
	m, err := New(Options{NoSocket: true})
	check.Must(t, err)
	check.Must(t, m.Healthy())
	listener := bufconn.Listen(1)
	check.Must(t, listener.Close())
	m.serve(t.Context(), listener)
	if m.Healthy() == nil {
		t.Error("a manager that no plugin can reach is healthy")
	}
}

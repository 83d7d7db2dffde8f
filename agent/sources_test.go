package agent_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"

	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/agent/agenttest"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestProgramMaySupplyTheHTTPSourceItself(t *testing.T) {
	var pods *store.Store
	agenttest.Start(t, setUp(func(b *agent.Builder) {
		pods = b.Pods
		pods.AddSource(nodekit.SourceHTTP)
	}))
	select {
	case <-pods.MayCleanUp(nodekit.SourceHTTP):
		t.Error("its pods may be stopped before it has synced")
	default:
	}
}

func TestCheckEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		cancel()
		<-r.Context().Done()
	}))
	defer server.Close()
	node := agenttest.New(t, func(k *v1beta1.KubeletConfiguration) { k.StaticPodURL = server.URL })
	made, err := agent.New(t.Context(), node.Config, nil, agent.Options{Unprivileged: true})
	check.Must(t, err)
	if _, err := made.Check(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the context's error", err)
	}
}

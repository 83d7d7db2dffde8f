package agent_test

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/agent/agenttest"
	"github.com/nodekit/nodekit/node/preflight"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestPreflightReadsTheSavedPodsAndLeavesThem(t *testing.T) {
	node := agenttest.New(t)
	check.Must(t, os.CopyFS(node.Config.RootDir, os.DirFS("../pod/offline/testdata/v1-sealed")))
	api := &rest.Config{Host: "http://api", Transport: linkDown{}}
	for _, recovers := range []bool{true, false} {
		lacksKey := false
		for _, finding := range agent.Preflight(t.Context(), node.Config, api, agent.Options{Unprivileged: true, OfflineRecovery: recovers}) {
			if finding.Outcome == preflight.WillNotStart && strings.Contains(finding.Problem, "there is no key") {
				lacksKey = true
			}
		}
		check.Equal(t, "the key is found missing", lacksKey, recovers)
		_, err := os.Stat(filepath.Join(node.Config.RootDir, "nodekit/offline/till.json"))
		check.Must(t, err)
	}
}

type linkDown struct{}

func (linkDown) RoundTrip(*http.Request) (*http.Response, error) {
	return nil, errors.New("network is unreachable")
}

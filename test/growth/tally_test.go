//go:build e2e

package growth

import (
	"bytes"
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// counts has CRI calls by method, and API requests by verb and resource. A list that is narrowed
// by a filter, as to one pod, is counted apart.
type counts map[string]int

// countedNode is a node all of whose calls and requests are counted.
type countedNode struct {
	*node
	auditLog string

	mu    sync.Mutex
	calls counts
}

const auditPolicy = `
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted]
rules: [{level: Metadata, userGroups: ["system:nodes"]}]
`

// newAuditedCluster returns a cluster that logs each request of a node before it answers.
func newAuditedCluster(t *testing.T) (cluster *testbed.Cluster, auditLog string) {
	dir := t.TempDir()
	policy, auditLog := filepath.Join(dir, "policy.yaml"), filepath.Join(dir, "audit.log")
	check.Must(t, os.WriteFile(policy, []byte(auditPolicy), 0o600))
	flags := []string{"--audit-policy-file=" + policy, "--audit-log-path=" + auditLog, "--audit-log-mode=blocking"}
	return testbed.NewCluster(t, testbed.ClusterOptions{APIServerFlags: flags}), auditLog
}

func newCountedNode(t *testing.T, cluster *testbed.Cluster, auditLog string, configure func(*kubeletconfig.KubeletConfiguration)) *countedNode {
	n := &countedNode{node: newNode(t, cluster, configure), auditLog: auditLog, calls: counts{}}
	critest.Before(n.runtime, func(ctx context.Context, request proto.Message) error {
		method, _ := grpc.Method(ctx)
		method = path.Base(method)
		message := request.ProtoReflect()
		if filter := message.Descriptor().Fields().ByName("filter"); filter != nil && proto.Size(message.Get(filter).Message().Interface()) > 0 {
			method += " by filter"
		}
		n.mu.Lock()
		defer n.mu.Unlock()
		n.calls[method]++
		return nil
	})
	return n
}

// tally returns the counts so far.
func (n *countedNode) tally() counts {
	n.mu.Lock()
	all := maps.Clone(n.calls)
	n.mu.Unlock()
	log, err := os.ReadFile(n.auditLog)
	check.Must(n.t, err)
	for line := range bytes.Lines(log[:bytes.LastIndexByte(log, '\n')+1]) {
		var entry auditEntry
		check.Must(n.t, json.Unmarshal(line, &entry))
		if entry.User.Username == "system:node:"+n.Name {
			all[entry.name()] += entry.weight()
		}
	}
	return all
}

type auditEntry struct {
	Stage, Verb    string
	User           struct{ Username string }
	ObjectRef      struct{ Namespace, Resource, Subresource string }
	ResponseStatus struct{ Code int }
}

func (e auditEntry) name() string {
	name := e.Verb + " " + path.Join(e.ObjectRef.Resource, e.ObjectRef.Subresource)
	if e.ObjectRef.Resource == "events" && e.ObjectRef.Namespace == metav1.NamespaceDefault {
		name += " of the node"
	}
	return name
}

// weight counts a request on its arrival. It takes back one for a token that was refused: how long
// the API server needs to learn of a new pod is not up to the agent.
func (e auditEntry) weight() int {
	switch code := e.ResponseStatus.Code; {
	case e.Stage == "RequestReceived":
		return 1
	case e.ObjectRef.Subresource == "token" && (code == http.StatusForbidden || code == http.StatusNotFound):
		return -1
	default:
		return 0
	}
}

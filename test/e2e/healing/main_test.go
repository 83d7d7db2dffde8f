//go:build e2e

// Package healing tests that a node comes through bad answers, restores and churn without a restart.
package healing

import (
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// nodeBehind returns a node whose requests first go to intercept, which reports whether it has answered.
func nodeBehind(t *testing.T, intercept func(http.ResponseWriter, *http.Request) bool) *testbed.Node {
	return testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Proxy: func(apiServer http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !intercept(w, r) {
				apiServer.ServeHTTP(w, r)
			}
		})
	}})
}

// budget is how many more requests are to be spoilt.
type budget struct{ atomic.Int32 }

func (b *budget) spend() bool { return b.Add(-1) >= 0 }

// job adds a byte to its file in dir each time that it runs, and then waits for the file "go".
func job(name, dir string) *v1.Pod {
	pod := testbed.NewPod(name, testbed.Shell("main", "echo >>/dir/"+name+"; until [ -e /dir/go ]; do sleep 0.2; done"))
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	testbed.MountHostDir(pod, "dir", dir)
	return pod
}

func runs(dir, name string) int {
	marks, _ := os.ReadFile(filepath.Join(dir, name))
	return len(marks)
}

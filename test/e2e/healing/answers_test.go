//go:build e2e

package healing

import (
	"context"
	"fmt"
	"net/http"
	"path"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func answerJSON(w http.ResponseWriter, code int, body string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	fmt.Fprint(w, body)
}

func TestNoAnswerToAStatusIsFinal(t *testing.T) {
	t.Parallel()
	var spoilt budget
	var answer atomic.Pointer[func(http.ResponseWriter)]
	node := nodeBehind(t, func(w http.ResponseWriter, r *http.Request) bool {
		spoil := r.Method == http.MethodPatch && strings.Contains(r.URL.Path, "/pods/") && spoilt.spend()
		if spoil {
			(*answer.Load())(w)
		}
		return spoil
	})
	for name, lie := range map[string]func(http.ResponseWriter){
		"no-route": func(w http.ResponseWriter) { http.Error(w, "no route", http.StatusNotFound) },
		"policy": func(w http.ResponseWriter) {
			answerJSON(w, http.StatusUnprocessableEntity, `{"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": 422, "reason": "Invalid"}`)
		},
		"empty": func(w http.ResponseWriter) { answerJSON(w, http.StatusOK, "{}") },
	} {
		dir := testbed.HostDir(t)
		pod := node.CreatePod(t, job(name, dir))
		pod.WaitReady(t)
		answer.Store(&lie)
		spoilt.Store(4)
		testbed.WriteFile(t, dir+"/go", "")
		pod.WaitPhase(t, v1.PodSucceeded)
	}
}

// A webhook that never answers, and whose failure is ignored, makes every request so slow.
func TestSlowRequestsGetTheirTime(t *testing.T) {
	t.Parallel()
	node := nodeBehind(t, func(_ http.ResponseWriter, r *http.Request) (gaveUp bool) {
		if r.Method != http.MethodDelete {
			return false
		}
		select {
		case <-time.After(10 * time.Second):
			return false
		case <-r.Context().Done():
			return true
		}
	})
	pod := node.CreatePod(t, testbed.NewPod("leaving", testbed.Idle("main")))
	pod.WaitReady(t)
	pod.Delete(t)
	pod.WaitGone(t)
}

func TestOneBadReviewLocksNobodyOut(t *testing.T) {
	t.Parallel()
	var undecided, failedTokens, failedRights budget
	node := nodeBehind(t, func(w http.ResponseWriter, r *http.Request) bool {
		switch resource := path.Base(r.URL.Path); {
		case resource == "tokenreviews" && undecided.spend():
			answerJSON(w, http.StatusCreated, `{"kind": "TokenReview", "apiVersion": "authentication.k8s.io/v1", "status": {"error": "the webhook is down"}}`)
		case resource == "tokenreviews" && failedTokens.spend(), resource == "subjectaccessreviews" && failedRights.spend():
			http.Error(w, "try again", http.StatusInternalServerError)
		default:
			return false
		}
		return true
	})
	cluster, namespace := node.Cluster, node.Cluster.Namespace(t)
	testbed.Create(t, cluster.Client.RbacV1().ClusterRoleBindings(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: namespace},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "system:kubelet-api-admin"},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: namespace, Name: "default"}},
	})
	testbed.Eventually(t, "the right to be in force", func(context.Context) error {
		_, err := cluster.TryKubectl(t, "", "auth", "can-i", "get", "nodes", "--subresource=metrics", "--as=system:serviceaccount:"+namespace+":default")
		return err
	})
	token, err := cluster.Client.CoreV1().ServiceAccounts(namespace).CreateToken(t.Context(), "default", &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	check.Must(t, err)
	scrape := func() int {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, node.URL()+"/metrics", nil)
		check.Must(t, err)
		request.Header.Set("Authorization", "Bearer "+token.Status.Token)
		response, err := node.HTTPClient(t, "").Do(request)
		check.Must(t, err)
		defer response.Body.Close()
		return response.StatusCode
	}

	undecided.Store(1)
	failedTokens.Store(1)
	failedRights.Store(1)
	check.Equal(t, "the scrape whose review is undecided", scrape(), http.StatusUnauthorized)
	check.Equal(t, "the next, whose reviews each fail once", scrape(), http.StatusOK)
}

func TestOneLostRenewalBreaksNoWatch(t *testing.T) {
	t.Parallel()
	var lost budget
	var renewals, podWatches atomic.Int32
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{
		Config: func(c *kubeletconfig.KubeletConfiguration) { c.NodeLeaseDurationSeconds = 8 },
		Proxy: func(apiServer http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				isRenewal := r.Method == http.MethodPut && strings.Contains(r.URL.Path, "/leases/")
				switch {
				case isRenewal && lost.spend():
					panic(http.ErrAbortHandler)
				case isRenewal:
					renewals.Add(1)
				case path.Base(r.URL.Path) == "pods" && r.URL.Query().Has("watch"):
					podWatches.Add(1)
				}
				apiServer.ServeHTTP(w, r)
			})
		},
	})
	node.CreatePod(t, testbed.NewPod("seen", testbed.Idle("main"))).WaitReady(t)
	lost.Store(1)
	enough := renewals.Load() + 3
	testbed.Eventually(t, "more renewals", func(context.Context) error {
		if n := renewals.Load(); n < enough {
			return fmt.Errorf("there were %d", n)
		}
		return nil
	})
	check.Equal(t, "watches of pods", podWatches.Load(), 1)
}

func TestRestoreOfEtcdRunsNoJobAgain(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet goes on watching from a version that is now in the future")
	cluster, dir := testbed.NewCluster(t, testbed.ClusterOptions{}), testbed.HostDir(t)
	node := cluster.AddNode(t, testbed.NodeOptions{})
	node.StopAgent(t)
	kept, removed := node.CreatePod(t, job("kept", dir)), node.CreatePod(t, job("removed", dir))
	restore := cluster.BackUp(t)

	testbed.WriteFile(t, dir+"/go", "")
	node.StartAgent(t)
	kept.WaitPhase(t, v1.PodSucceeded)
	removed.WaitPhase(t, v1.PodSucceeded)
	removed.Delete(t)
	testbed.Eventually(t, "nothing to be left of the removed job", func(context.Context) error {
		if left := node.Runtime.Sandboxes(t, removed.UID); len(left) > 0 {
			return fmt.Errorf("there is %v", left)
		}
		return nil
	})
	for i := range 300 { // The restored cluster must not catch up by itself.
		kept.Update(t, func(pod *v1.Pod) { pod.Labels = map[string]string{"edit": fmt.Sprint(i)} })
	}

	restore()
	// The bed's own watches are of no use any more.
	pods := cluster.Client.CoreV1().Pods(kept.Namespace)
	later := job("later", dir)
	later.Spec.NodeName = node.Name
	testbed.Create(t, pods, later)
	for _, name := range []string{"later", "kept", "removed"} {
		testbed.Eventually(t, name+" to show as Succeeded", func(ctx context.Context) error {
			pod, err := pods.Get(ctx, name, metav1.GetOptions{})
			if err == nil && pod.Status.Phase != v1.PodSucceeded {
				return fmt.Errorf("it is %s", testbed.Summary(pod))
			}
			return err
		})
		check.Equal(t, "runs of "+name, runs(dir, name), 1)
	}
}

func TestLogsAreServedAsSoonAsThePortIsOpen(t *testing.T) {
	t.Parallel()
	testbed.DiffersFromKubelet(t, "the kubelet answers 404 until it has its pods")
	node := nodeBehind(t, func(_ http.ResponseWriter, r *http.Request) bool {
		if path.Base(r.URL.Path) == "pods" && !r.URL.Query().Has("watch") {
			time.Sleep(2 * time.Second)
		}
		return false
	})
	pod := node.CreatePod(t, testbed.NewPod("talker", testbed.Shell("main", "echo hello; "+testbed.IdleScript)))
	pod.WaitReady(t)
	node.StopAgent(t)
	node.StartAgent(t)
	check.Equal(t, "the log", pod.Logs(t, "main"), "hello\n")
}

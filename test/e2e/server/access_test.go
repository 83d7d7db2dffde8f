//go:build e2e

package server

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// grant gives a user one verb on one subresource of nodes, and waits until that counts.
func grant(t *testing.T, cluster *testbed.Cluster, user, verb, subresource string) {
	t.Helper()
	meta, rbac := metav1.ObjectMeta{Name: user}, cluster.Client.RbacV1()
	_, err := rbac.ClusterRoles().Create(t.Context(), &rbacv1.ClusterRole{
		ObjectMeta: meta,
		Rules:      []rbacv1.PolicyRule{{APIGroups: []string{""}, Verbs: []string{verb}, Resources: []string{"nodes/" + subresource}}},
	}, metav1.CreateOptions{})
	check.Must(t, err)
	_, err = rbac.ClusterRoleBindings().Create(t.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: user}, Subjects: []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: user}},
	}, metav1.CreateOptions{})
	check.Must(t, err)
	testbed.Eventually(t, "the grant to count", func(context.Context) error {
		_, err := cluster.TryKubectl(t, "", "auth", "can-i", verb, "nodes", "--subresource="+subresource, "--as="+user)
		return err
	})
}

func TestEveryRouteNeedsItsRight(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Config: enablePages})
	clients := map[string]*http.Client{"nothing": node.HTTPClient(t, "no-rights")}
	for _, right := range []string{
		"get proxy", "create proxy", "get stats", "create stats", "get metrics", "get pods", "get healthz", "get configz", "get log", "create checkpoint",
		"update proxy", "get statusz",
	} {
		verb, subresource, _ := strings.Cut(right, " ")
		user := node.Cluster.Namespace(t) + "-" + verb + "-" + subresource
		grant(t, node.Cluster, user, verb, subresource)
		clients[right] = node.HTTPClient(t, user)
	}
	stranger := node.HTTPClient(t, "")
	verify := func(route string, header http.Header, enough ...string) {
		t.Helper()
		status := func(client *http.Client) int {
			method, path, _ := strings.Cut(route, " ")
			request, err := http.NewRequestWithContext(t.Context(), method, node.URL()+path, nil)
			check.Must(t, err)
			request.Header = header
			code, _, err := send(client, request)
			check.Must(t, err)
			return code
		}
		check.Equal(t, route+" with no credentials", status(stranger), http.StatusUnauthorized)
		for right, client := range clients {
			code := status(client)
			if allowed := code != http.StatusForbidden && code != http.StatusUnauthorized; allowed != slices.Contains(enough, right) {
				t.Errorf("%s answered %d to a user who may %s; it should need one of %q", route, code, right, enough)
			}
		}
	}
	plain := http.Header{}
	verify("GET /healthz", plain, "get healthz", "get proxy")
	verify("GET /healthz/syncloop", plain, "get healthz", "get proxy")
	verify("GET /statusz", plain, "get statusz")
	verify("GET /flagz", plain, "get configz")
	verify("PUT /debug/flags/v", plain, "update proxy")
	verify("GET /pods", plain, "get pods", "get proxy")
	verify("GET /configz", plain, "get configz", "get proxy")
	verify("GET /stats/summary?only_cpu_and_memory=true", plain, "get stats")
	verify("POST /stats/summary?only_cpu_and_memory=true", plain, "create stats")
	verify("GET /runningpods/", plain, "get pods", "get proxy")
	verify("GET /logs/", plain, "get log")
	verify("GET /logs/?query=absent", plain, "get log")
	verify("POST /checkpoint/default/absent/main", plain, "create checkpoint")
	verify("POST /run/default/absent/main?cmd=id", plain, "create proxy")
	for _, path := range []string{"", "/resource", "/cadvisor", "/probes", "/slis"} {
		verify("GET /metrics"+path, plain, "get metrics")
	}
	verify("GET /containerLogs/default/absent/main", plain, "get proxy")
	verify("GET /debug/pprof/heap", plain, "get proxy")
	streams := []string{"/exec/default/absent/main?command=id&output=1", "/attach/default/absent/main?output=1", "/portForward/default/absent"}
	for _, path := range streams {
		verify("POST "+path, plain, "create proxy")
	}

	testbed.DiffersFromKubelet(t, "the kubelet opens a WebSocket for whoever may only get nodes/proxy")
	for _, path := range streams {
		verify("GET "+path, http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}}, "create proxy")
	}
	verify("GET /explain", plain, "get pods", "get proxy")
	verify("GET /explain/default/absent", plain, "get pods", "get proxy")
}

func TestBearerTokens(t *testing.T) {
	t.Parallel()
	node := testbed.SharedNode(t)
	grant(t, node.Cluster, "system:serviceaccount:"+node.Cluster.Namespace(t)+":default", "get", "metrics")
	token := strings.TrimSpace(node.Cluster.Kubectl(t, "create", "token", "default"))
	for _, c := range []struct {
		token, path string
		want        int
	}{{token, "/metrics", http.StatusOK}, {token, "/pods", http.StatusForbidden}, {token + "x", "/metrics", http.StatusUnauthorized}} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, node.URL()+c.path, nil)
		check.Must(t, err)
		request.Header.Set("Authorization", "Bearer "+c.token)
		code, _, err := send(node.HTTPClient(t, ""), request)
		check.Must(t, err)
		check.Equal(t, "the status of "+c.path, code, c.want)
	}
	if strings.Contains(node.AgentLog(t), token) {
		t.Error("the agent logged a token")
	}
}

func TestNodeWithoutAPIServerOrNetwork(t *testing.T) {
	t.Parallel()
	const secret = "hunter2-hunter2"
	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})
	node := cluster.AddNode(t, testbed.NodeOptions{Stopped: true, Network: testbed.NetworkMissing, Config: func(c *kubeletconfig.KubeletConfiguration) {
		c.Authorization.Mode = kubeletconfig.KubeletAuthorizationModeAlwaysAllow
		c.MaxPods = 42
		if !testbed.IsKubelet() { // which does not promise to hide it
			c.StaticPodURLHeader = map[string][]string{"Authorization": {secret}}
		}
	}})
	cluster.StopAPIServer(t)
	static := testbed.NewPod("static", testbed.Idle("main"))
	static.Spec.HostNetwork = true
	node.WriteManifest(t, static)
	node.StartAgent(t)

	testbed.Eventually(t, "the plain /healthz to say ok", func(ctx context.Context) error {
		body, err := get(ctx, http.DefaultClient, "http://"+net.JoinHostPort(node.IP, "10248")+"/healthz")
		if err == nil && body != "ok" {
			err = fmt.Errorf("it says %q", body)
		}
		return err
	})
	_, err := get(t.Context(), http.DefaultClient, "http://"+net.JoinHostPort(node.IP, "10248")+"/pods")
	failsWith(t, err, "answered 404")
	_, err = get(t.Context(), http.DefaultClient, "http://"+net.JoinHostPort(node.IP, "10255")+"/pods")
	failsWith(t, err, "connection refused")

	client := admin(t, node)
	testbed.Eventually(t, "/pods to list the static pod", func(ctx context.Context) error {
		body, err := get(ctx, client, node.URL()+"/pods")
		var list v1.PodList
		if err == nil && (json.Unmarshal([]byte(body), &list) != nil || len(list.Items) != 1 || list.Items[0].Name != "static-"+node.Name) {
			err = fmt.Errorf("it is %s", body)
		}
		return err
	})
	body, err := get(t.Context(), client, node.URL()+"/configz")
	check.Must(t, err)
	var shown struct {
		Config kubeletconfig.KubeletConfiguration `json:"kubeletconfig"`
	}
	check.Must(t, json.Unmarshal([]byte(body), &shown))
	check.Equal(t, "a field that was set", shown.Config.MaxPods, 42)
	check.Equal(t, "a default", shown.Config.ContainerLogMaxSize, "10Mi")
	if strings.Contains(body+node.AgentLog(t), secret) {
		t.Error("a secret is in /configz or the log")
	}
}

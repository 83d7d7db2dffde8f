//go:build e2e

package image

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// helperScript notes each call, and answers with a user and a secret.
const helperScript = `#!/bin/sh
echo "${0##*-} $1 $(cat)" >>"${0%%/*}/calls"
echo '{"Username": "%s", "Secret": "%s"}'
`

// newTokenRegistry serves those who have traded the identity token for an access token.
func newTokenRegistry(t *testing.T, identityToken string) *testbed.Registry {
	return testbed.NewRegistry(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch {
			case r.URL.Path == "/token" && r.PostFormValue("refresh_token") == identityToken:
				fmt.Fprint(w, `{"access_token": "granted"}`)
			case r.Header.Get("Authorization") == "Bearer granted":
				next.ServeHTTP(w, r)
			default:
				w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="http://%s/token",service="registry"`, r.Host))
				w.WriteHeader(http.StatusUnauthorized)
			}
		})
	})
}

// It sets PATH, and so can't be parallel.
func TestCredentialHelpers(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet runs no Docker credential helpers")
	basic, bearer, dir := newRegistry(t), newTokenRegistry(t, passwordPrefix+"token"), t.TempDir()
	writeFile(t, filepath.Join(dir, "docker-credential-store"), fmt.Sprintf(helperScript, "node", passwordPrefix+"node"))
	writeFile(t, filepath.Join(dir, "docker-credential-cloud"), fmt.Sprintf(helperScript, "<token>", passwordPrefix+"token"))
	writeFile(t, filepath.Join(dir, "docker-credential-alice"), fmt.Sprintf(helperScript, "alice", passwordPrefix+"alice"))
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	node := stoppedNode(t, fmt.Sprintf(`{"credsStore": "store", "credHelpers": {%q: "cloud"}}`, bearer.Host), testbed.NodeOptions{})
	node.StartAgent(t)
	node.WaitReady(t)

	expectEdition(t, node.CreatePod(t, reader("password", basic.Push(t, edition("node/web:1", "password")), v1.PullAlways)), "password")
	expectEdition(t, node.CreatePod(t, reader("token", bearer.Push(t, edition("web:1", "token")), v1.PullAlways)), "token")

	testbed.Create(t, node.Cluster.Client.CoreV1().Secrets(node.Cluster.Namespace(t)), &v1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: "helper"}, Type: v1.SecretTypeDockerConfigJson,
		StringData: map[string]string{v1.DockerConfigJsonKey: fmt.Sprintf(`{"credsStore": "alice", "credHelpers": {%q: "alice"}}`, basic.Host)},
	})
	pod := reader("secret", basic.Push(t, edition("alice/web:1", "secret")), v1.PullAlways)
	pod.Spec.ImagePullSecrets = []v1.LocalObjectReference{{Name: "helper"}}
	check.Contains(t, "message", waitingMessage(t, node.CreatePod(t, pod), "ErrImagePull"), "401")

	calls, err := os.ReadFile(filepath.Join(dir, "calls"))
	check.Must(t, err)
	check.Contains(t, "calls", string(calls), "store get "+basic.Host+"\ncloud get "+bearer.Host+"\n")
	check.Equal(t, "whether the Secret's helper ran", strings.Contains(string(calls), "alice"), false)
	events := node.Cluster.Kubectl(t, "get", "events", "--all-namespaces", "--output=json")
	check.Equal(t, "whether a secret is in an event or the log", strings.Contains(events+node.AgentLog(t), passwordPrefix), false)
}

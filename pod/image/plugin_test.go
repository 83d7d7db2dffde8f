package image

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	providerv1 "k8s.io/kubelet/pkg/apis/credentialprovider/v1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

// provider is a plugin that notes each request, and then runs a script.
type provider struct {
	t   *testing.T
	dir string
}

func newProvider(t *testing.T, script string) provider {
	p := provider{t, t.TempDir()}
	writeFile(t, p.dir, "requests", "")
	writeFile(t, p.dir, "plugin", "#!/bin/sh\ncd \"${0%/*}\"\nread -r request\necho \"$request\" >>requests\n"+script+"\n")
	return p
}

// answer is a script that prints a credential, in which the shell expands variables.
func answer(keyType, duration, user string) string {
	if duration != "" {
		duration = `"cacheDuration": "` + duration + `",`
	}
	return fmt.Sprintf(`cat <<END
{"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderResponse", "cacheKeyType": %q, %s
 "auth": {"*.test": {"username": %q, "password": "${PASSWORD:-password-of-plugin}"}}}
END`, keyType, duration, user)
}

const providerConfig = `apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers:
- name: plugin
  apiVersion: credentialprovider.kubelet.k8s.io/v1
  matchImages: ["*.test"]
  defaultCacheDuration: 1h
`

// options configure the provider, with more of its fields in YAML.
func (p provider) options(more string) Options {
	return Options{ProviderBinDir: p.dir, ProviderConfig: writeFile(p.t, p.dir, "config.yaml", providerConfig+"  "+more+"\n")}
}

func (p provider) requests() (requests []providerv1.CredentialProviderRequest) {
	data, err := os.ReadFile(filepath.Join(p.dir, "requests"))
	check.Must(p.t, err)
	for line := range strings.Lines(string(data)) {
		var request providerv1.CredentialProviderRequest
		check.Must(p.t, json.Unmarshal([]byte(line), &request))
		requests = append(requests, request)
	}
	return requests
}

func TestPluginGetsItsRequestArgumentsAndEnvironment(t *testing.T) {
	p := newProvider(t, answer("Image", "", "$1/$REGION"))
	r := newRig(t, p.options("args: ['a; b']\n  env: [{name: REGION, value: north}]"))
	check.Must(t, r.pull(newPod("pod"), web))
	check.Must(t, r.pull(newPod("pod"), "no.match.test/web"))
	equal(t, "users", r.takeUsers(), []string{"a; b/north", ""})
	equal(t, "requests", p.requests(), []providerv1.CredentialProviderRequest{{
		TypeMeta: metav1.TypeMeta{APIVersion: "credentialprovider.kubelet.k8s.io/v1", Kind: "CredentialProviderRequest"},
		Image:    "registry.test/team/web",
	}})
}

func TestPluginAnswersAreCached(t *testing.T) {
	for _, test := range []struct {
		keyType, duration  string
		runs, tenMinutesOn int
	}{
		{"Image", "", 3, 3}, {"Registry", "", 2, 2}, {"Global", "", 1, 1}, {"Global", "5m", 1, 2}, {"Global", "0s", 4, 5},
	} {
		p := newProvider(t, answer(test.keyType, test.duration, "plugin"))
		withRig(t, p.options(""), func(t *testing.T, r *rig) {
			for _, image := range []string{"a.test/web:1", "a.test/web:2", "a.test/db", "b.test/web"} {
				check.Must(t, r.pull(newPod("pod"), image))
			}
			equal(t, fmt.Sprint("runs with ", test), len(p.requests()), test.runs)
			time.Sleep(10 * time.Minute)
			check.Must(t, r.pull(newPod("pod"), "a.test/web:1"))
			equal(t, fmt.Sprint("later runs with ", test), len(p.requests()), test.tenMinutesOn)
			equal(t, "users", strings.Join(r.takeUsers(), " "), "plugin plugin plugin plugin plugin")
		})
	}
}

func TestPodsThatStartTogetherRunAPluginOnce(t *testing.T) {
	p := newProvider(t, answer("Image", "", "plugin"))
	r := newRig(t, p.options(""))
	var pods sync.WaitGroup
	for i := range 20 {
		pods.Go(func() {
			if err := r.pull(newPod(fmt.Sprint(i)), web); err != nil {
				t.Error(err)
			}
		})
	}
	pods.Wait()
	equal(t, "runs", len(p.requests()), 1)
}

func TestFaultyPluginIsPassedOver(t *testing.T) {
	good := answer("Image", "", "plugin")
	for want, script := range map[string]string{
		"denied for [redacted]":            good + "\necho denied for $KEY >&2; exit 1",
		"invalid JSON at byte":             good + "\necho trailing",
		"not Image, Registry or Global":    answer("Forever", "", "plugin"),
		"a field has an invalid value":     answer("Image", "password-of-plugin", "plugin"),
		"not a CredentialProviderResponse": strings.Replace(good, "/v1", "/v1beta1", 1),
		"printed more than":                "exec yes password-of-plugin",
	} {
		r := newRig(t, newProvider(t, script).options("env: [{name: KEY, value: access-key-of-node}]"))
		check.Must(t, r.pull(newPod("pod"), web))
		equal(t, "users", r.takeUsers(), []string{""})
		contains(t, r.said(), "credential provider plugin", want)
		lacks(t, r.said(), "password-of-plugin", "access-key-of-node")
	}
}

func TestHungPluginEndsWithItsPod(t *testing.T) {
	p := newProvider(t, "exec sleep 3600")
	r := newRig(t, p.options(""))
	ctx, cancel := context.WithTimeout(r.ctx, 100*time.Millisecond)
	defer cancel()
	if _, err := r.configure(ctx, newPod("pod"), web, v1.PullAlways); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want the context's error", err)
	}
}

// accounts has every service account. All but "plain" have the annotation "role".
type accounts struct{ corev1.ServiceAccountInterface }

func (a accounts) ServiceAccounts(string) corev1.ServiceAccountInterface { return a }

func (accounts) Get(_ context.Context, name string, _ metav1.GetOptions) (*v1.ServiceAccount, error) {
	account := &v1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: name}}
	if name != "plain" {
		account.Annotations = map[string]string{"role": "reader", "private": "x"}
	}
	return account, nil
}

func (accounts) CreateToken(_ context.Context, name string, request *authenticationv1.TokenRequest, _ metav1.CreateOptions) (*authenticationv1.TokenRequest, error) {
	token := fmt.Sprintf("%s-%s-%s", name, request.Spec.BoundObjectRef.UID, request.Spec.Audiences[0])
	return &authenticationv1.TokenRequest{Status: authenticationv1.TokenRequestStatus{Token: token}}, nil
}

func tokenRig(t *testing.T, p provider, cacheType string) *rig {
	options := p.options(`tokenAttributes: {serviceAccountTokenAudience: registry, requireServiceAccount: true,
    requiredServiceAccountAnnotationKeys: [role], optionalServiceAccountAnnotationKeys: [absent], cacheType: ` + cacheType + `}`)
	options.ServiceAccounts = accounts{}
	return newRig(t, options)
}

func podOf(name, account string) *v1.Pod {
	pod := newPod(name)
	pod.Spec.ServiceAccountName = account
	return pod
}

func TestPluginWithTokens(t *testing.T) {
	for cacheType, want := range map[string][]string{
		"ServiceAccount": {"alice-a-registry", "bob-c-registry"},
		"Token":          {"alice-a-registry", "alice-b-registry", "bob-c-registry"},
	} {
		p := newProvider(t, answer("Global", "", "plugin"))
		r := tokenRig(t, p, cacheType)
		for _, pod := range []*v1.Pod{podOf("a", "alice"), podOf("b", "alice"), podOf("c", "bob"), podOf("d", "plain"), podOf("static", "")} {
			check.Must(t, r.pull(pod, web))
		}
		equal(t, "users", r.takeUsers(), []string{"plugin", "plugin", "plugin", "", ""})
		var tokens []string
		for _, request := range p.requests() {
			tokens = append(tokens, request.ServiceAccountToken)
			equal(t, "annotations", request.ServiceAccountAnnotations, map[string]string{"role": "reader"})
		}
		equal(t, "tokens with cacheType "+cacheType, tokens, want)
	}
}

func TestTokenReachesNeitherTheLogNorAnotherPod(t *testing.T) {
	for want, script := range map[string]string{
		"[redacted]":      `echo "$request" >&2; exit 1`,
		"cacheType Token": "PASSWORD=alice-a-registry\n" + answer("Global", "", "plugin"),
	} {
		r := tokenRig(t, newProvider(t, script), "ServiceAccount")
		check.Must(t, r.pull(podOf("a", "alice"), web))
		equal(t, "users", r.takeUsers(), []string{""})
		contains(t, r.said(), want)
		lacks(t, r.said(), "alice-a-registry")
	}
}

func TestProviderConfigErrorsNameFileAndField(t *testing.T) {
	p := newProvider(t, "")
	for _, test := range []struct{ old, new, want string }{
		{"kind: CredentialProviderConfig", "kind: Pod", "kind:"},
		{"config.k8s.io/v1", "config.k8s.io/v2", "apiVersion:"},
		{"matchImages", "matchImage", `unknown field "matchImage"`},
		{"name: plugin", "name: absent", "providers[0].name:"},
		{"name: plugin", "name: ../plugin", "providers[0].name: \"../plugin\" is not the name of a file"},
		{"kubelet.k8s.io/v1", "kubelet.k8s.io/v2", "providers[0].apiVersion:"},
		{`["*.test"]`, "[]", "providers[0].matchImages:"},
		{`["*.test"]`, `["a[.test"]`, "providers[0].matchImages[0]:"},
		{"1h", "-1h", "providers[0].defaultCacheDuration:"},
		{"1h", "1h\n  tokenAttributes: {}", "providers[0].tokenAttributes.requireServiceAccount:"},
	} {
		file := writeFile(t, p.dir, "config.yaml", strings.Replace(providerConfig, test.old, test.new, 1))
		_, err := loadPlugins(file, p.dir, nil)
		contains(t, err, file+": ", test.want)
	}
}

func TestProviderConfigDirectory(t *testing.T) {
	p, dir := newProvider(t, ""), t.TempDir()
	writeFile(t, p.dir, "second", "")
	writeFile(t, dir, "README", "not YAML")
	_, err := loadPlugins(dir, p.dir, nil)
	contains(t, err, dir+" has no")

	writeFile(t, dir, "20.yml", strings.Replace(providerConfig, "name: plugin", "name: second", 1))
	writeFile(t, dir, "10.yaml", "\uFEFF"+strings.ReplaceAll(providerConfig, "\n", "\r\n"))
	plugins, err := loadPlugins(dir, p.dir, nil)
	check.Must(t, err)
	equal(t, "order", []string{plugins[0].Name, plugins[1].Name}, []string{"plugin", "second"})

	writeFile(t, dir, "30.yaml", providerConfig)
	_, err = loadPlugins(dir, p.dir, nil)
	contains(t, err, `30.yaml: providers[0].name: "plugin" is used twice`)
}

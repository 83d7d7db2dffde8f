package image

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestKeysMatchImages(t *testing.T) {
	for _, test := range []struct {
		key, image string
		want       bool
	}{
		{"registry.test", "registry.test/web", true},
		{"https://registry.test/v2/", "registry.test/web", true},
		{"http://registry.test:5000", "registry.test:5000/web:1", true},
		{"registry.test", "registry.test:5000/web", false},
		{"registry.test:5000", "registry.test/web", false},
		{"registry.test", "registry.test.other.test/web", false},
		{"registry.test", "other.test/registry.test/web", false},
		{"registry.test/team", "registry.test/team/web", true},
		{"registry.test/team", "registry.test/web", false},
		{"*.registry.test", "eu.registry.test/web", true},
		{"*.registry.test", "registry.test/web", false},
		{"*.registry.test", "a.eu.registry.test/web", false},
		{"eu*.*.test", "eu1.registry.test/web", true},
		{"[fd00::1]:5000", "[fd00::1]:5000/web", true},
		{"[fd00::1]:5000", "[fd00::2]:5000/web", false},
		{"https://index.docker.io/v1/", "busybox", true},
		{"https://index.docker.io/v1/", "registry.test/busybox", false},
		{"docker.io", "team/web", true},
		{"", "busybox", false},
	} {
		name, err := parseName(test.image)
		check.Must(t, err)
		equal(t, fmt.Sprintf("whether %q matches %s", test.key, test.image), parseKey(test.key).matches(name.repository), test.want)
	}
}

func encoded(s string) string { return base64.StdEncoding.EncodeToString([]byte(s)) }

func entry(fields string) string { return `{"auths": {"registry.test": {` + fields + `}}}` }

func TestDockerConfigForms(t *testing.T) {
	alice := []credential{{username: "alice", password: "p:w"}}
	plain := entry(`"username": "alice", "password": "p:w"`)
	for name, test := range map[string]struct {
		config string
		want   []credential
		err    string
	}{
		"plain":             {config: plain, want: alice},
		"saved on Windows":  {config: "\uFEFF" + strings.ReplaceAll(plain, " ", "\r\n\t"), want: alice},
		"auth wins":         {config: entry(`"username": "bob", "auth": "` + encoded("alice:p:w") + `"`), want: alice},
		"padded auth":       {config: entry(`"auth": "YTpiYw=="`), want: []credential{{username: "a", password: "bc"}}},
		"unpadded auth":     {config: entry(`"auth": "YTpiYw"`), want: []credential{{username: "a", password: "bc"}}},
		"wrapped auth":      {config: entry(`"auth": "YTpi\nYw==\n"`), want: []credential{{username: "a", password: "bc"}}},
		"identity token":    {config: entry(`"auth": "` + encoded("0000:") + `", "identitytoken": "t"`), want: []credential{{identityToken: "t"}}},
		"credential helper": {config: `{"auths": {"registry.test": {}}, "credsStore": "desktop"}`},
		"one bad entry":     {config: `{"auths": {"bad.test": {"auth": "!"}, "registry.test": {"auth": "` + encoded("alice:p:w") + `"}}}`, want: alice, err: `"bad.test"`},
		"wrong type":        {config: entry(`"password": 12345678`), err: "password"},
		"cut short":         {config: plain[:20], err: "invalid JSON at byte 20"},
	} {
		ring, err := parseDockerConfig([]byte(test.config), false)
		if diff := cmp.Diff(test.want, ring.lookUp("registry.test/web"), cmp.AllowUnexported(credential{})); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
		if test.err == "" {
			check.Must(t, err)
		} else {
			contains(t, err, test.err)
		}
	}
}

func FuzzDockerConfig(f *testing.F) {
	f.Add("registry.test/team", `"username": "a"`, false)
	f.Add("https://[*.test:/v1/", `"auth": 1`, true)
	f.Fuzz(func(t *testing.T, key, fields string, legacy bool) {
		const secret = "not-for-any-log"
		ring, err := parseDockerConfig(fmt.Appendf(nil, `{"auths": {%q: {"password": %q, %s}}}`, key, secret, fields), legacy)
		ring.lookUp("registry.test/team/web")
		if err != nil && !strings.Contains(key+fields, secret) {
			lacks(t, err.Error(), secret)
		}
	})
}

func TestCredentialsAreTriedInOrder(t *testing.T) {
	p := newProvider(t, answer("Image", "", "plugin"))
	options := p.options("")
	options.DockerConfigFiles = []string{writeFile(t, t.TempDir(), "config.json", login("node"))}
	options.Secrets = secrets{
		"glob":      `{"auths": {"*.test": {"username": "glob"}, "other.test": {"username": "unrelated"}}}`,
		"host":      login("host"),
		"duplicate": login("host"),
		"legacy":    `{"registry.test/team": {"username": "path"}}`,
	}
	r := newRig(t, options)
	accepted := make(chan string, 1)
	critest.Before(r.runtime, func(_ context.Context, request *runtimeapi.PullImageRequest) error {
		user := <-accepted
		if accepted <- user; request.GetAuth().GetUsername() != user {
			return errors.New("unauthorized")
		}
		return nil
	})
	pod := newPod("pod", "glob", "", "host", "duplicate", "legacy")

	accepted <- "host"
	check.Must(t, r.pull(pod, web))
	equal(t, "users tried until one worked", r.takeUsers(), []string{"path", "host"})
	equal(t, "runs of the plugin", len(p.requests()), 0)

	<-accepted
	accepted <- ""
	equal(t, "error", r.pull(pod, web).Error(), "unauthorized")
	equal(t, "users tried in vain", r.takeUsers(), []string{"path", "host", "glob", "node", "plugin"})

	check.Must(t, r.pull(pod, "unknown.registry.test/web"))
	if pulls := r.takePulls(); len(pulls) != 1 || pulls[0].GetAuth() != nil {
		t.Errorf("where nothing matches, the pulls are %v", pulls)
	}
}

func TestUnusableSecretsAreReportedAndPassedOver(t *testing.T) {
	r := newRig(t, Options{Secrets: secrets{"broken": login("broken") + "}", "opaque": login("opaque"), "good": login("good")}})
	check.Must(t, r.pull(newPod("pod", "missing", "broken", "opaque", "good"), web))
	equal(t, "users", r.takeUsers(), []string{"good"})
	contains(t, r.said(), "FailedToRetrieveImagePullSecret: Unable to retrieve some image pull secrets (missing, broken, opaque)", "secret default/broken: invalid JSON")
	lacks(t, r.said(), "password-of")
}

func TestNodeConfigIsTheFirstUsableFileAndIsReadAnew(t *testing.T) {
	dir := t.TempDir()
	r := newRig(t, Options{DockerConfigFiles: []string{
		filepath.Join(dir, "config.json"), writeFile(t, dir, "broken.json", "{"),
		writeFile(t, dir, ".dockercfg", `{"registry.test": {"username": "legacy"}}`),
	}})
	check.Must(t, r.pull(newPod("pod"), web))
	contains(t, r.said(), "broken.json: invalid JSON")
	writeFile(t, dir, "config.json", login("current"))
	check.Must(t, r.pull(newPod("pod"), web))
	writeFile(t, dir, "config.json", "{}")
	check.Must(t, r.pull(newPod("pod"), web))
	equal(t, "users", r.takeUsers(), []string{"legacy", "current", ""})
}

func TestDockerConfigFiles(t *testing.T) {
	t.Setenv("HOME", "/home/me")
	equal(t, "files", DockerConfigFiles("/node"), []string{
		"/node/config.json", "config.json", "/home/me/.docker/config.json", "/.docker/config.json",
		"/node/.dockercfg", ".dockercfg", "/home/me/.dockercfg", "/.dockercfg",
	})
}

func TestSecretsThatARegistryEchoesAreHidden(t *testing.T) {
	r := newRig(t, Options{Secrets: secrets{
		"basic": login("alice"), "token": entry(`"identitytoken": "identity-token", "registrytoken": "registry-token"`),
	}})
	critest.Before(r.runtime, func(_ context.Context, request *runtimeapi.PullImageRequest) error {
		auth := request.GetAuth()
		return fmt.Errorf("refused %v, Basic %s", auth, encoded(auth.GetUsername()+":"+auth.GetPassword()))
	})
	pod := newPod("pod", "basic", "token")
	failure, backOff := r.pull(pod, web), r.pull(pod, web)
	contains(t, backOff, "refused", "[redacted]")
	lacks(t, fmt.Sprint(failure, backOff, r.said()), "password-of-alice", encoded("alice:password-of-alice"), "identity-token", "registry-token")
}

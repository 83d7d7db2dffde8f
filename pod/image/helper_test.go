package image

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// helperDir is a directory in PATH, whose helpers note each call and then run a script.
type helperDir struct {
	t   *testing.T
	dir string
}

func newHelpers(t *testing.T, scripts map[string]string) helperDir {
	h := helperDir{t, t.TempDir()}
	t.Setenv("PATH", h.dir+string(filepath.ListSeparator)+os.Getenv("PATH"))
	for name, script := range scripts {
		writeFile(t, h.dir, helperPrefix+name, fmt.Sprintf("#!/bin/sh\necho \"%s $* $(cat)\" >>\"${0%%/*}/calls\"\n%s\n", name, script))
	}
	return h
}

func helperLogin(user string) string {
	return fmt.Sprintf(`echo '{"ServerURL": "x", "Username": %q, "Secret": "password-of-helper"}'`, user)
}

// rig returns a node with this Docker config.
func (h helperDir) rig(config string) *rig {
	return newRig(h.t, Options{DockerConfigFiles: []string{writeFile(h.t, h.dir, "config.json", config)}})
}

func (h helperDir) calls() []string {
	data, err := os.ReadFile(filepath.Join(h.dir, "calls"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	check.Must(h.t, err)
	return strings.Split(strings.TrimSpace(string(data)), "\n")
}

func TestHelperIsChosenByRegistry(t *testing.T) {
	h := newHelpers(t, map[string]string{"store": helperLogin("store"), "own": helperLogin("own"), "hub": helperLogin("hub")})
	r := h.rig("\uFEFF" + `{"credsStore": "store", "credHelpers": {"registry.test": "own", "https://index.docker.io/v1/": "hub", "plain.test": ""}}`)
	for _, image := range []string{web, "registry.test:5000/web", "busybox", "plain.test/web"} {
		check.Must(t, r.pull(newPod("pod"), image))
	}
	equal(t, "users", r.takeUsers(), []string{"own", "store", "hub", ""})
	equal(t, "calls", h.calls(), []string{"own get registry.test", "store get registry.test:5000", "hub get https://index.docker.io/v1/"})
}

func TestHelperGivesAnIdentityToken(t *testing.T) {
	r := newHelpers(t, map[string]string{"store": helperLogin("<token>")}).rig(`{"credsStore": "store"}`)
	check.Must(t, r.pull(newPod("pod"), web))
	auth := r.takePulls()[0].GetAuth()
	equal(t, "user, password and token", []string{auth.GetUsername(), auth.GetPassword(), auth.GetIdentityToken()}, []string{"", "", "password-of-helper"})
}

func TestHelperGoesBeforeTheFileAndStaysSecret(t *testing.T) {
	r := newHelpers(t, map[string]string{"store": helperLogin("helper")}).rig(`{"credsStore": "store", "auths": {"registry.test": {"username": "file"}}}`)
	critest.Before(r.runtime, func(_ context.Context, request *runtimeapi.PullImageRequest) error {
		return fmt.Errorf("refused %v", request.GetAuth())
	})
	err := r.pull(newPod("pod"), web)
	equal(t, "users", r.takeUsers(), []string{"helper", "file"})
	lacks(t, fmt.Sprint(err, r.said()), "password-of-helper")
}

func TestHelperWithoutALoginIsPassedOver(t *testing.T) {
	for name, test := range map[string]struct{ helper, script, complaint string }{
		"not found":  {"h", "echo 'credentials not found in native keychain'; exit 1", ""},
		"empty":      {"h", `echo '{"Username": "", "Secret": ""}'`, ""},
		"failure":    {"h", "echo password-of-helper; echo password-of-helper >&2; exit 3", "exit status 3"},
		"not JSON":   {"h", "echo password-of-helper", "invalid JSON"},
		"endless":    {"h", "yes password-of-helper", "printed more than"},
		"absent":     {"absent", "", "executable file not found"},
		"named path": {"x/../docker-credential-h", helperLogin("helper"), "not by a path"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newHelpers(t, map[string]string{"h": test.script}).rig(fmt.Sprintf(`{"credsStore": %q}`, test.helper))
			check.Must(t, r.pull(newPod("pod"), web))
			equal(t, "users", r.takeUsers(), []string{""})
			equal(t, "whether it was reported", strings.Contains(r.said(), "credential helper"), test.complaint != "")
			contains(t, r.said(), test.complaint)
			lacks(t, r.said(), "password-of-helper")
		})
	}
}

func TestHelperThatHangsIsKilled(t *testing.T) {
	newHelpers(t, map[string]string{"h": "exec sleep 3600"})
	_, err := helper{name: "h", registry: "registry.test", timeout: 50 * time.Millisecond}.keyring(t.Context())
	equal(t, "whether it timed out", errors.Is(err, context.DeadlineExceeded), true)
}

func TestSecretNamesNoHelper(t *testing.T) {
	h := newHelpers(t, map[string]string{"h": helperLogin("helper")})
	r := newRig(t, Options{Secrets: secrets{"named": `{"auths": {}, "credsStore": "h", "credHelpers": {"registry.test": "h"}}`}})
	check.Must(t, r.pull(newPod("pod", "named"), web))
	equal(t, "users", r.takeUsers(), []string{""})
	equal(t, "calls", h.calls(), nil)
}

func TestMistypedHelpersLeaveTheLogins(t *testing.T) {
	r := newHelpers(t, nil).rig(`{"credHelpers": ["h"], "auths": {"registry.test": {"username": "file"}}}`)
	check.Must(t, r.pull(newPod("pod"), web))
	equal(t, "users", r.takeUsers(), []string{"file"})
	contains(t, r.said(), "config.json: field", "credHelpers", "has the wrong type")
}

package server_test

import (
	"errors"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nodekit/nodekit/test/testbed/check"
)

// newLogRig allows queries, on a node that has no journalctl.
func newLogRig(t *testing.T) (r *rig, dir string) {
	t.Setenv("PATH", t.TempDir())
	r = newRig(t)
	dir = filepath.Join(r.dir, "log")
	check.Must(t, os.MkdirAll(dir+"/pods", 0o700))
	check.Must(t, os.WriteFile(dir+"/pods/0.log", []byte("inside"), 0o600))
	r.options.NodeLogDir, r.options.Config.EnableSystemLogQuery = dir, new(true)
	return r, dir
}

// fakeJournalctl knows the units kubelet and -f, and runs script for any other request.
func fakeJournalctl(t *testing.T, script string) {
	const head = `#!/bin/sh
[ "$1" = --field=_SYSTEMD_UNIT ] && { printf '%s\n' init.scope kubelet.service -f.service; exit; }
`
	check.Must(t, os.WriteFile(filepath.Join(os.Getenv("PATH"), "journalctl"), []byte(head+script), 0o700))
}

func TestNothingLeadsOutOfTheLogDirectory(t *testing.T) {
	r, dir := newLogRig(t)
	r.options.NodeLogDir = filepath.Join(r.dir, "link-to-log")
	check.Must(t, errors.Join(
		os.Symlink(dir, r.options.NodeLogDir),
		os.WriteFile(r.dir+"/outside", []byte("secret"), 0o600),
		os.Symlink(r.options.NodeLogDir+"/pods/0.log", dir+"/absolute"),
		os.Symlink("pods/0.log", dir+"/relative"),
		os.Symlink(r.dir+"/outside", dir+"/absolute-out"),
		os.Symlink("../outside", dir+"/relative-out"),
		os.Symlink(r.dir+"/absent", dir+"/dangling"),
		os.Symlink(r.dir, dir+"/parent"),
		os.Symlink("loop", dir+"/loop"),
		syscall.Mkfifo(dir+"/pipe", 0o600),
	))
	r.start()
	for _, name := range []string{"absolute", "relative"} {
		for _, prefix := range []string{"", "?query=", "?query=/"} {
			r.expect(admin, "GET /logs/"+prefix+name, 200, "inside")
		}
	}
	for _, name := range []string{"absolute-out", "relative-out", "dangling", "loop", "parent", "parent/outside", "..%2Foutside", "a%00"} {
		r.expect(admin, "GET /logs/"+name, 404, "404 page not found")
		r.expect(admin, "GET /logs/?query=./"+name, 406, "file does not exist")
	}
	for _, service := range []string{"absolute-out", "relative-out", "dangling", "parent", ".", ".."} {
		r.expect(admin, "GET /logs/?query="+service, 200, "log not found for "+service)
	}
	r.expect(admin, "GET /logs/pipe", 403, "")
	r.expect(admin, "GET /logs/?query=pipe", 200, "error getting log for pipe")
	r.expect(admin, "GET /logs/pods/0.log", 206, "side", "Range: bytes=2-")
}

func TestTheGateOverridesTheQuerySetting(t *testing.T) {
	r, _ := newLogRig(t)
	r.options.NoLogQuery = true
	r.start().expect(admin, "GET /logs/?query=pods/0.log", 200, `<a href="pods/">`)
}

func TestAQueryIsOnlyValuesToJournalctl(t *testing.T) {
	r, _ := newLogRig(t)
	fakeJournalctl(t, `printf '%s\n' "$@"`)
	const pattern = `--file=/x "$(id)"; *`
	query := url.Values{
		"query": {"kubelet", "-f"}, "pattern": {pattern}, "boot": {"-1"}, "tailLines": {"0"},
		"sinceTime": {"1970-01-01T02:01:00+02:00"}, "untilTime": {"1970-01-01T00:02:00Z"},
	}
	got := r.start().expect(admin, "GET /logs/?"+query.Encode(), 200, "")
	check.Equal(t, "arguments", strings.Split(strings.TrimSpace(got), "\n"), []string{
		"--utc", "--no-pager", "--output=short-precise", "--boot=-1", "--unit=kubelet.service", "--unit=-f.service",
		"--since=@60", "--until=@120", "--lines=0", "--grep=" + pattern,
	})
}

func TestAQueryCoversAllBootsUnlessItNamesOne(t *testing.T) {
	r, _ := newLogRig(t)
	fakeJournalctl(t, `echo "$@"`)
	r.start()
	r.expect(admin, "GET /logs/?query=kubelet&boot=0", 200, "--boot=0")
	if got := r.expect(admin, "GET /logs/?query=kubelet", 200, "--unit=kubelet"); strings.Contains(got, "--boot") {
		t.Errorf("the arguments are %s", got)
	}
}

func TestServicesAreLookedUpInTheJournalAndThenInFiles(t *testing.T) {
	r, dir := newLogRig(t)
	fakeJournalctl(t, "echo journal; echo complaint >&2; exit 1")
	check.Must(t, os.WriteFile(dir+"/kubelet.log", []byte("stale"), 0o600))
	check.Must(t, os.WriteFile(dir+"/let.log", []byte("file"), 0o600))
	r.start()
	for _, encoding := range []string{"Accept-Encoding: identity", "Accept-Encoding: "} { // The client then asks for gzip.
		got := r.expect(admin, "GET /logs/?query=let&query=kubelet", 200, "", encoding)
		check.Equal(t, "the logs", got, "journal\ncomplaint\nfile")
	}
	r.expect(admin, "GET /logs/?query=kubelet&pattern=%00", 200, "journal output not available")
}

func TestAJournalThatBreaksOffIsNotTakenForWhole(t *testing.T) {
	r, _ := newLogRig(t)
	fakeJournalctl(t, `printf '%9999s' part; kill -9 $$`)
	response, err := r.start().client(nil).Do(r.request(admin, "GET /logs/?query=kubelet", "Accept-Encoding: identity"))
	check.Must(t, err)
	defer response.Body.Close()
	if _, err := io.ReadAll(response.Body); err == nil {
		t.Error("the response ended well")
	}
}

func TestAQueryEndsThoughItsClientStalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, dir := newLogRig(t)
		check.Must(t, os.WriteFile(dir+"/big", make([]byte, 1<<20), 0o600))
		response, err := r.start().client(nil).Do(r.request(admin, "GET /logs/?query=big", "Accept-Encoding: identity"))
		check.Must(t, err)
		defer response.Body.Close()
		time.Sleep(time.Minute)
		if got, err := io.ReadAll(response.Body); err == nil || len(got) == 1<<20 {
			t.Errorf("after a minute, the client still got %d bytes and the error %v", len(got), err)
		}
	})
}

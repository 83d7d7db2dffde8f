//go:build e2e

package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/internal/footprint"
)

const (
	repo = "../../.."
	// asCommandVar makes the test binary the command. The tests stay outside the bed, as a user does.
	asCommandVar = "PLAYGROUND_TEST_AS_COMMAND"
)

func TestMain(m *testing.M) {
	if os.Getenv(asCommandVar) != "" {
		main()
	}
	m.Run()
}

func TestStandalone(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the bed's kubelet predates the Pods gRPC API")
	t.Parallel()
	s := start(t)
	s.expectSamples(t)

	add := s.expect(t, `(?m)^  (sed .*)$`)[1]
	shell(t, add)
	s.expect(t, `default/mine-node-1 +Running, ready`)
	shell(t, "rm "+add[strings.LastIndex(add, " ")+1:])
	s.expect(t, `default/mine-node-1 +gone`)
	s.interrupt(t)
}

func TestCluster(t *testing.T) {
	t.Parallel()
	s := start(t, "-cluster")
	s.expectSamples(t)

	setUp := "PATH=$PWD/.tools/bin:$PATH; export KUBECACHEDIR=" + t.TempDir() + "; " + s.expect(t, `export KUBECONFIG=\S+`)[0] + "; "
	if got := shell(t, setUp+s.expect(t, `kubectl logs .*`)[0]); !strings.HasPrefix(got, "hello from hello-node-1\n") {
		t.Errorf("kubectl logs printed %q", got)
	}
	shell(t, setUp+"kubectl run mine --image="+testbed.BusyboxImage+" -- sleep 3600")
	s.expect(t, `default/mine +Running, ready`)
	if got := shell(t, setUp+"echo piped | kubectl exec -i mine -- cat"); got != "piped\n" {
		t.Errorf("kubectl exec printed %q", got)
	}
	shell(t, setUp+"kubectl delete pod mine --now --wait=false")
	s.expect(t, `default/mine +gone`)

	shell(t, setUp+s.expect(t, `kubectl apply .*`)[0])
	s.expect(t, `default/counter-0 +Running, ready`)
	expectLog := func(want string) {
		testbed.Eventually(t, "the log "+want, func(context.Context) error {
			if got := shell(t, setUp+"kubectl logs counter-0"); got != want+"\n" {
				return fmt.Errorf("it is %q", got)
			}
			return nil
		})
	}
	expectLog("start number 1")
	shell(t, setUp+"kubectl delete pod counter-0")
	s.expect(t, `(?s)default/counter-0 +gone.*default/counter-0 +Running, ready`)
	expectLog("start number 2")
	s.interrupt(t)
}

// session is a run of the command.
type session struct {
	cmd    *exec.Cmd
	output string // a file
	exited chan struct{}
}

func start(t *testing.T, args ...string) *session {
	output, err := os.Create(filepath.Join(t.TempDir(), "output"))
	if err != nil {
		t.Fatal(err)
	}
	defer output.Close()
	s := &session{cmd: exec.Command("/proc/self/exe", args...), output: output.Name(), exited: make(chan struct{})}
	s.cmd.Dir, s.cmd.Env = repo, append(os.Environ(), asCommandVar+"=1")
	s.cmd.Stdout, s.cmd.Stderr = output, output
	s.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	if err := s.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		_ = s.cmd.Wait() // interrupt checks the exit code.
		close(s.exited)
	}()
	t.Cleanup(func() {
		_ = s.cmd.Process.Signal(syscall.SIGQUIT) // If it still runs, this keeps its logs.
		<-s.exited
	})
	return s
}

// expect waits for output that matches, and returns the match and its groups.
func (s *session) expect(t *testing.T, pattern string) (match []string) {
	t.Helper()
	re := regexp.MustCompile(pattern)
	testbed.Eventually(t, "output matching "+pattern, func(context.Context) error {
		output, err := os.ReadFile(s.output)
		if match = re.FindStringSubmatch(string(output)); err != nil || match != nil {
			return err
		}
		select {
		case <-s.exited:
			output, _ = os.ReadFile(s.output)
			t.Fatalf("the command ended with %v:\n%s", s.cmd.ProcessState, output)
		default:
		}
		return fmt.Errorf("so far:\n%s", output)
	})
	return match
}

func (s *session) expectSamples(t *testing.T) {
	t.Helper()
	s.expect(t, `default/hello-node-1 +Running, ready, 10\.201\.1\.\d+: main running\n`)
	s.expect(t, `default/probed-node-1 +Running, ready, .*: web running\n`)
	s.expect(t, `default/sidecar-node-1 +Running, ready, .*: setup exited 0, server running, main running\n`)
}

// interrupt presses Ctrl-C, which signals the whole process group, and checks that nothing is left.
func (s *session) interrupt(t *testing.T) {
	t.Helper()
	used := footprint.Take(t, s.cmd.Process.Pid, s.expect(t, `manifests in (\S+)/node-1/manifests`)[1])
	used = append(used, s.expect(t, `The agent's log: (.+)/node-1/`)[1])
	if err := syscall.Kill(-s.cmd.Process.Pid, syscall.SIGINT); err != nil {
		t.Fatal(err)
	}
	<-s.exited
	if code := s.cmd.ProcessState.ExitCode(); code != 0 {
		t.Errorf("the exit code is %d, which make would report as an error", code)
	}
	if err := used.Left(); err != nil {
		t.Error(err)
	}
}

// shell runs a command line as a user would, and returns its output.
func shell(t *testing.T, line string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, "sh", "-c", line)
	cmd.Dir = repo
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", line, err, output)
	}
	return string(output)
}

//go:build e2e

package server

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestStreams(t *testing.T) {
	onEachRuntime(t, func(t *testing.T, version testbed.Containerd) {
		node := testbed.SharedNodeOn(t, version)
		echo := testbed.Shell("echo", `while read -r line; do echo "got $line"; done`)
		echo.Stdin = true
		pod := node.CreatePod(t, testbed.NewPod("streams", testbed.WebServer("web"), echo))
		pod.WaitReady(t)

		for protocol, webSocket := range map[string]bool{"WebSocket": true, "SPDY": false} {
			run := func(name string, test func(*testing.T, func(...string) *exec.Cmd)) {
				t.Run(name+" over "+protocol, func(t *testing.T) {
					test(t, func(args ...string) *exec.Cmd { return kubectl(t, pod, node.Cluster, webSocket, args...) })
				})
			}
			run("exec", testExec)
			run("attach", testAttach)
			run("cp", testCopy)
			run("port-forward", testPortForward)
		}

		// An API server speaks SPDY to nodes whatever kubectl speaks, but other clients come directly.
		t.Run("WebSocket to the node, with a terminal", func(t *testing.T) {
			config := rest.CopyConfig(node.Cluster.Config)
			config.Host = node.URL()
			url := fmt.Sprintf("%s/exec/%s/%s/%s/web?command=tty&input=1&output=1&tty=1", node.URL(), pod.Namespace, pod.Name, pod.UID)
			executor, err := remotecommand.NewWebSocketExecutorForProtocols(config, http.MethodGet, url, "v4.channel.k8s.io")
			check.Must(t, err)
			stdin, keyboard := io.Pipe()
			defer keyboard.Close()
			var stdout bytes.Buffer
			check.Must(t, executor.StreamWithContext(t.Context(), remotecommand.StreamOptions{Stdin: stdin, Stdout: &stdout, Tty: true}))
			if !strings.HasPrefix(stdout.String(), "/dev/pts/") {
				t.Errorf("tty printed %q", stdout.String())
			}
		})

		t.Run("debug", func(t *testing.T) {
			node.Cluster.Kubectl(t, "debug", "--namespace="+pod.Namespace, pod.Name, "--profile=general", "--container=debugger",
				"--target=web", "--image="+testbed.OtherBusyboxImage, "--", "sh", "-c", "cat /etc/image; echo; pidof httpd >/dev/null && echo seen; sleep 3600")
			pod.WaitContainer(t, "debugger", "running", func(s v1.ContainerStatus) bool { return s.State.Running != nil })
			waitLog(t, node, pod, "debugger", "seen\n")
			check.Equal(t, "the debugger's image", strings.TrimSpace(pod.Exec(t, "debugger", "cat /etc/image")), "2")
		})
	})
}

func testExec(t *testing.T, kubectl func(...string) *exec.Cmd) {
	const awkward = "a b&command=c%20\"é"
	cmd := kubectl("exec", "-i", "streams", "-c", "web", "--", "sh", "-c", `cat; echo "$0" >&2; exit 7`, awkward)
	var stdout, stderr strings.Builder
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader("input"), &stdout, &stderr
	if exit, ok := errors.AsType[*exec.ExitError](cmd.Run()); !ok || exit.ExitCode() != 7 {
		t.Errorf("kubectl ended with %v, want exit status 7", exit)
	}
	check.Equal(t, "stdout", stdout.String(), "input")
	check.Equal(t, "stderr", stderr.String(), awkward+"\ncommand terminated with exit code 7\n")
}

func testAttach(t *testing.T, kubectl func(...string) *exec.Cmd) {
	cmd := kubectl("attach", "-i", "--quiet", "streams", "-c", "echo")
	stdin, err := cmd.StdinPipe()
	check.Must(t, err)
	stdout, err := cmd.StdoutPipe()
	check.Must(t, err)
	check.Must(t, cmd.Start())
	// Input may begin to flow before output does, so it is repeated until answered.
	answered := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(stdout).ReadString('\n')
		answered <- line
	}()
	testbed.Eventually(t, "an answer", func(context.Context) error {
		select {
		case line := <-answered:
			check.Equal(t, "the answer", line, "got hello\n")
			return nil
		default:
			_, err := io.WriteString(stdin, "hello\n")
			return errors.Join(errors.New("there is none"), err)
		}
	})
}

func testCopy(t *testing.T, kubectl func(...string) *exec.Cmd) {
	content := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	sent, received := filepath.Join(t.TempDir(), "sent"), filepath.Join(t.TempDir(), "received")
	check.Must(t, os.WriteFile(sent, content, 0o600))
	for _, paths := range [][]string{{sent, "streams:/tmp/blob"}, {"streams:/tmp/blob", received}} {
		if output, err := kubectl("cp", "-c", "web", paths[0], paths[1]).CombinedOutput(); err != nil {
			t.Fatalf("kubectl cp %q: %v: %s", paths, err, output)
		}
	}
	back, err := os.ReadFile(received)
	check.Must(t, err)
	if !bytes.Equal(back, content) {
		t.Errorf("the %d bytes that came back are not the %d that were sent", len(back), len(content))
	}
}

func testPortForward(t *testing.T, kubectl func(...string) *exec.Cmd) {
	cmd := kubectl("port-forward", "--address=127.0.0.1", "streams", ":8080")
	stdout, err := cmd.StdoutPipe()
	check.Must(t, err)
	check.Must(t, cmd.Start())
	var address string
	_, err = fmt.Fscanf(stdout, "Forwarding from %s", &address)
	check.Must(t, err)
	client := &http.Client{Timeout: testbed.Patience, Transport: &http.Transport{DisableKeepAlives: true}}
	page, err := get(t.Context(), client, "http://"+address)
	check.Must(t, err)
	check.Equal(t, "the page", page, "streams\n")
}

func TestStaticPodAnswersThroughItsMirror(t *testing.T) {
	t.Parallel()
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	static := testbed.NewPod("static", testbed.Shell("main", "echo hello; "+testbed.IdleScript))
	node.WriteManifest(t, static)
	mirror := node.MirrorPod(t, static)
	mirror.WaitReady(t)
	waitLog(t, node, mirror, "main", "hello\n")
	check.Equal(t, "exec", mirror.Exec(t, "main", "echo inside"), "inside\n")
}

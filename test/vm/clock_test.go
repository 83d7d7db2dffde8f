//go:build e2e

package vm

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// It is not parallel, because the clock is the whole machine's.
func TestClockJumps(t *testing.T) {
	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{})
	server := node.CreatePod(t, testbed.NewPod("server", testbed.Idle("main")))
	crasher := node.CreatePod(t, testbed.NewPod("crasher", testbed.Shell("main", "exit 1")))
	server.WaitReady(t)
	token := func() string {
		paths, _ := filepath.Glob(filepath.Join(node.RootDir, "pods", string(server.UID), "volumes/*/*/token"))
		content, err := os.ReadFile(paths[0])
		check.Must(t, err)
		return string(content)
	}
	old := token()

	// To a process, that is what two hours of suspension look like.
	testbed.JumpClock(t, 2*time.Hour)
	setBack := false
	defer func() {
		if !setBack {
			testbed.JumpClock(t, -2*time.Hour)
		}
	}()
	testbed.Eventually(t, "a new token", func(context.Context) error {
		if token() == old {
			return errors.New("it is the old one")
		}
		return nil
	})

	testbed.DiffersFromKubelet(t, "the kubelet's back-off lasts until the clock has caught up")
	waiting := crasher.WaitContainer(t, "main", "backing off since the jump", func(s v1.ContainerStatus) bool {
		last := s.LastTerminationState.Terminated
		return s.State.Waiting != nil && last != nil && time.Since(last.FinishedAt.Time) < time.Hour
	})
	testbed.JumpClock(t, -2*time.Hour)
	setBack = true
	crasher.WaitContainer(t, "main", "restarted", func(s v1.ContainerStatus) bool { return s.RestartCount > waiting.RestartCount })
	check.Equal(t, "the server's restarts", testbed.ContainerStatus(server.WaitReady(t), "main").RestartCount, 0)
}

func TestJumpBringsTheCertificatesRenewalForward(t *testing.T) {
	testbed.DiffersFromKubelet(t, "the kubelet sleeps until the time that it first worked out")
	cluster := testbed.SharedCluster(t)
	node := cluster.AddNode(t, testbed.NodeOptions{Stopped: true, Flags: []string{"--rotate-certificates"}})
	user := "system:node:" + node.Name
	identity := cluster.ConfigFor(t, user, "system:nodes")
	testbed.WriteFile(t, filepath.Join(node.RootDir, "pki/kubelet-client-current.pem"), string(identity.CertData)+string(identity.KeyData))
	node.StartAgent(t)
	node.WaitReady(t)
	findRequest := func(ctx context.Context) error {
		list, err := cluster.Client.CertificatesV1().CertificateSigningRequests().List(ctx, metav1.ListOptions{})
		isOurs := func(r certificatesv1.CertificateSigningRequest) bool { return r.Spec.Username == user }
		if err == nil && !slices.ContainsFunc(list.Items, isOurs) {
			return errors.New("there is none")
		}
		return err
	}
	if findRequest(t.Context()) == nil {
		t.Fatal("a new certificate was renewed")
	}

	const mostOfItsLife = 350 * 24 * time.Hour
	testbed.JumpClock(t, mostOfItsLife)
	defer testbed.JumpClock(t, -mostOfItsLife)
	testbed.Eventually(t, "a request for a certificate", findRequest)
}

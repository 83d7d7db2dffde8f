// Playground is "make run" and "make cluster": one node of the test bed, running the sample
// manifests until Ctrl-C. Run it as root, from the top of the repository.
package main

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/nodekit/nodekit/test/testbed"
)

const samples = "examples/manifests"

func main() {
	flags := flag.NewFlagSet("playground", flag.ExitOnError)
	withCluster := flags.Bool("cluster", false, "also run a control plane, and print a kubeconfig for it")
	_ = flags.Parse(os.Args[1:]) // It exits on error.
	testbed.MainUntilInterrupted(playground{withCluster: *withCluster})
}

type playground struct{ withCluster bool }

// Run returns only if the agent ends. Ctrl-C is handled outside, by the bed.
func (p playground) Run() int {
	var t terminal
	var node *testbed.Node
	var kubeconfig string
	if p.withCluster {
		fmt.Println("starting the control plane ...")
		cluster := testbed.NewCluster(t, testbed.ClusterOptions{Controllers: true})
		kubeconfig = cluster.ExposeToHost(t)
		t.check(giveToUser(kubeconfig))
		fmt.Println("starting containerd and the agent ...")
		node = cluster.AddNode(t, testbed.NodeOptions{})
		fmt.Println("starting the CSI driver ...")
		offerStorage(t, node)
	} else {
		fmt.Println("starting containerd and the agent ...")
		node = testbed.NewStandaloneNode(t, testbed.NodeOptions{})
	}
	t.check(giveToUser(node.ManifestDir))
	t.check(printGuide(node, kubeconfig))

	if p.withCluster {
		go printFromAPIServer(node.Cluster)
	} else {
		go printFromAgent(node)
	}
	t.check(os.CopyFS(node.ManifestDir, os.DirFS(samples)))
	manifests, err := filepath.Glob(filepath.Join(node.ManifestDir, "*"))
	t.check(err)
	t.check(giveToUser(manifests...))

	for node.AgentErr() == nil {
		time.Sleep(time.Second)
	}
	t.Errorf("%v", node.AgentErr())
	return 1
}

func printGuide(node *testbed.Node, kubeconfig string) error {
	fmt.Printf(`
%[1]s is up, and runs the manifests in %[2]s
They are copies of %[3]s. Edit or remove one there, or add a pod:

  sed 's/name: hello/name: mine/' %[3]s/hello.yaml > %[2]s/mine.yaml

There is no network outside the node, so the images are %[4]s and %[5]s.
Container logs: %[6]s
The agent's log: %[7]s
`, node.Name, node.ManifestDir, samples, testbed.BusyboxImage, testbed.OtherBusyboxImage, node.PodLogsDir, node.AgentLogFile)

	if kubeconfig != "" {
		kubectl, err := filepath.Abs(".tools/bin/kubectl")
		if err != nil {
			return err
		}
		fmt.Printf(`
To use the cluster from another shell (if you have no kubectl, there is %[1]s):

  export KUBECONFIG=%[2]s
  kubectl get nodes,pods
  kubectl logs hello-%[3]s
  kubectl run shell -it --rm --image=%[4]s -- sh

The default StorageClass makes volumes on loop devices, which go with the cluster:

  kubectl apply -f %[5]s
`, kubectl, kubeconfig, node.Name, testbed.BusyboxImage, statefulSample)
	}
	fmt.Print("\nCtrl-C stops and removes everything.\n\n")
	return nil
}

// giveToUser lets whoever ran sudo use the files from their own shell.
func giveToUser(paths ...string) error {
	uid, err := strconv.Atoi(os.Getenv("SUDO_UID"))
	if err != nil {
		return nil // There is no such user.
	}
	for _, path := range paths {
		if err := os.Lchown(path, uid, -1); err != nil {
			return err
		}
	}
	return nil
}

// terminal stands in for a test. It needs no cleanups, because everything goes with the bed.
type terminal struct{}

func (terminal) Helper()        {}
func (terminal) Name() string   { return "playground" }
func (terminal) Failed() bool   { return false }
func (terminal) Cleanup(func()) {}

func (terminal) Logf(format string, args ...any)     { fmt.Fprintf(os.Stderr, format+"\n", args...) }
func (t terminal) Errorf(format string, args ...any) { t.Logf(format, args...) }

func (t terminal) Fatalf(format string, args ...any) {
	t.Logf(format, args...)
	os.Exit(1)
}

func (t terminal) check(err error) {
	if err != nil {
		t.Fatalf("playground: %v", err)
	}
}

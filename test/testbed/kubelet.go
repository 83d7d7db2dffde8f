package testbed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

const (
	socketTaken     = pluginapi.KubeletSocket + ": bind: address already in use"
	maxKubeletTries = 5
)

func isStockKubelet(binary string) bool {
	return binary == filepath.Join(bed.repo, ".tools/bin/kubelet")
}

// launchKubelet returns a stock kubelet once it has bound the device plugins' socket, or has failed otherwise.
//
// That path is fixed, so all nodes of a bed share it. A kubelet unlinks it and then binds it, and
// exits if another node's agent came in between. It has touched no pod by then, and is started again.
func (n *Node) launchKubelet(t TB, binary string) *process {
	t.Helper()
	for tries := 1; ; tries++ {
		logged := len(n.AgentLog(t))
		kubelet := n.launch(t, binary)
		Eventually(t, "the kubelet of "+n.Name+" to serve device plugins", func(context.Context) error {
			if !kubelet.running() {
				return nil
			}
			return holdsPluginSocket(kubelet)
		})
		if kubelet.running() || tries == maxKubeletTries || !strings.Contains(n.AgentLog(t)[logged:], socketTaken) {
			return kubelet
		}
	}
}

// holdsPluginSocket looks among the sockets of the kubelet's own network namespace.
func holdsPluginSocket(kubelet *process) error {
	sockets, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/unix", kubelet.cmd.Process.Pid))
	if err == nil && !strings.Contains(string(sockets), pluginapi.KubeletSocket) {
		return errors.New("it has not bound " + pluginapi.KubeletSocket)
	}
	return err
}

// Nodeagent is a Kubernetes node made of nodekit's packages. It takes the kubelet's
// flags and configuration files.
//
// It is package agent with nothing added. To make an agent of your own, copy this file
// and fill in more of the options.
package main

import "github.com/nodekit/nodekit/agent"

// These are set with -ldflags '-X main.kubeletVersion=… -X main.agentVersion=…'.
var (
	// kubeletVersion is what the node claims to be.
	kubeletVersion string
	// agentVersion is linked in by make dist. Otherwise it is the module's.
	agentVersion string
)

func main() {
	agent.Main(agent.Options{Version: agentVersion, KubeletVersion: kubeletVersion})
}

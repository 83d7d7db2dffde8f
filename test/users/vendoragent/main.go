// Vendoragent is a vendor's kubelet: the whole agent, with an admission hook and a CPU
// policy of its own.
package main

import (
	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent"
)

func main() { agent.Main(agent.Options{Hooks: []nodekit.Hook{ownedOnly{}}, CPUPolicy: unlessStatic}) }

package agent_test

import (
	"context"
	"log"

	"github.com/spf13/pflag"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/node/config"
)

// ownedOnly is a hook that refuses a pod for which no team answers.
type ownedOnly struct{}

func (ownedOnly) HookName() string { return "owned-only" }

func (ownedOnly) AdmitPod(_ context.Context, args nodekit.AdmitArgs) error {
	if args.Pod.Labels["team"] == "" {
		return &nodekit.RefusalError{Reason: "Unowned", Message: "metadata.labels has no team"}
	}
	return nil
}

func ExampleMain() {
	agent.Main(agent.Options{Hooks: []nodekit.Hook{ownedOnly{}}})
}

// A distribution's kubelet has a flag, a feature gate and node labels of its own.
func ExampleMain_distribution() {
	sysctls := pflag.StringToString("pod-sysctls", nil, "sysctls for every pod")
	agent.Main(agent.Options{Vendor: config.Vendor{
		Gates:      map[config.Gate]bool{"FastBoot": false},
		NodeLabels: []string{"node-role.kubernetes.io/"},
		Edit:       func(k *v1beta1.KubeletConfiguration) { k.DefaultPodSysctls = *sysctls },
	}})
}

func ExampleNew() {
	ctx, cluster := context.Background(), &rest.Config{Host: "https://127.0.0.1:6443"}
	cfg, _, err := config.New(&v1beta1.KubeletConfiguration{MaxPods: 250}, config.Node{Name: "node-1"})
	if err != nil {
		log.Fatal(err)
	}
	node, err := agent.New(ctx, cfg, cluster, agent.Options{})
	if err != nil {
		log.Fatal(err)
	}
	if err := node.Run(ctx); err != nil {
		log.Fatal(err)
	}
}

func ExampleBuilder() {
	agent.Main(agent.Options{Setup: func(_ context.Context, b *agent.Builder) error {
		b.AddHookBefore(agent.AllocationHook, ownedOnly{})
		b.DropHook(agent.EvictionHook)
		b.Node.Amend(func(node *v1.Node) { node.Labels["example.com/rack"] = "7" })
		return nil
	}})
}

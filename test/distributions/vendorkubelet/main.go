// Vendorkubelet takes what the distributions' own kubelets take beyond the stock one's settings.
package main

import (
	"context"
	"strconv"

	"github.com/spf13/pflag"
	v1 "k8s.io/api/core/v1"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/agent"
	"github.com/nodekit/nodekit/node/config"
)

func main() {
	sysctls := pflag.StringToString("pod-sysctls", nil, "")
	cloudConfig := pflag.String("cloud-config", "", "")
	logFile := pflag.String("log-file", "", "")
	pflag.Int("log-file-max-size", 0, "")
	pflag.Bool("alsologtostderr", false, "")
	pflag.Bool("logtostderr", true, "")
	pflag.String("stderrthreshold", "", "")

	agent.Main(agent.Options{
		Vendor: config.Vendor{
			Gates:      map[config.Gate]bool{"AdminNetworkPolicy": false, "NewOLM": false},
			NodeLabels: []string{"node-role.kubernetes.io/"},
			Edit:       func(k *v1beta1.KubeletConfiguration) { k.DefaultPodSysctls = *sysctls },
		},
		// The Node shows the tests what has arrived.
		Setup: func(_ context.Context, b *agent.Builder) error {
			b.Node.Amend(func(node *v1.Node) {
				node.Annotations["example.com/cloud-config"] = *cloudConfig
				node.Annotations["example.com/log-file"] = *logFile
				node.Annotations["example.com/gate"] = strconv.FormatBool(b.Config.Enabled("AdminNetworkPolicy"))
			})
			return nil
		},
	})
}

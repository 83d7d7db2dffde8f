package agent

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/go-logr/logr"
)

// giveMounterClusterDNS lets an nfs volume name a Service as its server. The program of
// --experimental-mounter-path runs in the directory rootfs beside it, whose resolv.conf the
// kubelet writes. Volumes that name an address can do without, so a failure is only logged.
func (b *Builder) giveMounterClusterDNS(ctx context.Context) error {
	cfg := b.Config
	var content strings.Builder
	for _, server := range cfg.ClusterDNS {
		fmt.Fprintln(&content, "nameserver", server)
	}
	// Why resolvConf can't be read is told on each pod.
	if node, _ := b.Env.NodeDNS(); node != nil && len(node.Searches) > 0 {
		fmt.Fprintln(&content, "search", strings.Join(node.Searches, " "))
	}
	path := filepath.Join(filepath.Dir(cfg.MounterPath), "rootfs", "etc", "resolv.conf")
	if err := os.WriteFile(path, []byte(content.String()), 0o600); err != nil {
		logr.FromContextOrDiscard(ctx).Error(err, "The mounter of nfs volumes can't resolve the names of Services")
	}
	return nil
}

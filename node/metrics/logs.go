package metrics

import (
	"iter"
	"os"
	"path/filepath"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/fsusage"
	"github.com/nodekit/nodekit/internal/poddir"
	"github.com/nodekit/nodekit/internal/podstatus"
)

// Logs returns kubelet_container_log_filesystem_used_bytes, for the running containers of
// pods, whose logs are below podLogsDir. The All method in pod/store fits.
func Logs(podLogsDir string, pods func() iter.Seq[*nodekit.PodSnapshot]) prometheus.Collector {
	used := gaugeFamily("kubelet_container_log_filesystem_used_bytes", "The disk that a container's logs take.", "uid", "namespace", "pod", "container")
	return newReader(func(s *scrape) {
		for snapshot := range pods() {
			if snapshot.Status == nil {
				continue
			}
			pod := snapshot.Pod
			dir := filepath.Join(podLogsDir, poddir.LogsName(pod.Namespace, pod.Name, pod.UID))
			for _, container := range podstatus.Running(snapshot.Status) {
				if bytes, err := filesUsage(filepath.Join(dir, container.Name)); err == nil {
					s.add(used, float64(bytes), string(pod.UID), pod.Namespace, pod.Name, container.Name)
				}
			}
		}
	}, used)
}

// filesUsage adds up the disk that a directory's own files take.
func filesUsage(dir string) (bytes uint64, _ error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return 0, err
	}
	for _, entry := range entries {
		// A file that has gone was rotated away meanwhile.
		if info, err := entry.Info(); err == nil {
			bytes += fsusage.Allocated(info)
		}
	}
	return bytes, nil
}

package stats

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"github.com/nodekit/nodekit/internal/poddir"
)

// NodeStorage returns the node's root filesystem and those of the runtime.
func (p *Provider) NodeStorage(ctx context.Context) (statsapi.NodeStats, error) {
	runtime, runtimeErr := p.runtimeStorage(ctx)
	root, rootErr := filesystem(p.opts.RootDir)
	return statsapi.NodeStats{NodeName: p.nodeName, Fs: root, Runtime: &runtime}, errors.Join(runtimeErr, rootErr)
}

// runtimeStorage returns the filesystems on which the runtime keeps images and
// writable layers, which are usually one. What is used is the runtime's share.
func (p *Provider) runtimeStorage(ctx context.Context) (statsapi.RuntimeStats, error) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	info, err := p.runtime.ImageService().ImageFsInfo(ctx, &runtimeapi.ImageFsInfoRequest{})
	if err == nil && len(info.GetImageFilesystems()) == 0 {
		err = errors.New("it names none")
	}
	if err != nil {
		return statsapi.RuntimeStats{}, fmt.Errorf("asking the runtime for its filesystems: %w", err)
	}
	images := info.GetImageFilesystems()[0]
	layers := images
	if own := info.GetContainerFilesystems(); len(own) > 0 {
		layers = own[0]
	}
	imageFs, imageErr := runtimeFilesystem(images)
	containerFs, containerErr := runtimeFilesystem(layers)
	return statsapi.RuntimeStats{ImageFs: imageFs, ContainerFs: containerFs}, errors.Join(imageErr, containerErr)
}

// runtimeFilesystem has no capacity if the runtime's storage is no directory, as with devmapper.
func runtimeFilesystem(used *runtimeapi.FilesystemUsage) (*statsapi.FsStats, error) {
	stats, err := filesystem(used.GetFsId().GetMountpoint())
	if err != nil {
		stats = &statsapi.FsStats{}
	}
	stats.Time, stats.UsedBytes, stats.InodesUsed = runtimeTime(used.GetTimestamp()), value(used.GetUsedBytes()), value(used.GetInodesUsed())
	return stats, unlessGone(err)
}

// PodStorage returns what a pod keeps on the node: its volumes, and each running
// container's writable layer and logs. Its ephemeral storage is the sum of those,
// without volumes in memory but with the logs of containers that have ended.
// Volumes that outlive the pod are not measured.
//
// It walks the pod's directories, so its cost grows with the number of its files.
// Writable layers are as the runtime last measured them.
func (p *Provider) PodStorage(ctx context.Context, pod *v1.Pod) (statsapi.PodStats, error) {
	stats := statsapi.PodStats{PodRef: reference(pod)}
	var running []container
	if snapshot := p.pods.Get(pod.UID); snapshot != nil {
		running = runningContainers(snapshot.Status)
	}
	for _, c := range running {
		stats.Containers = append(stats.Containers, c.stats(usage{}))
	}
	writable, err := p.writableLayers(ctx, &runtimeapi.ContainerStatsFilter{
		LabelSelector: map[string]string{kubelettypes.KubernetesPodUIDLabel: string(pod.UID)},
	})
	err = errors.Join(err, p.addStorage(ctx, &stats, pod, running, writable))
	return stats, err
}

// layers are containers' writable layers, by container ID.
type layers map[string]*runtimeapi.FilesystemUsage

func (p *Provider) writableLayers(ctx context.Context, filter *runtimeapi.ContainerStatsFilter) (layers, error) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	found := layers{}
	for stats, err := range p.runtime.ContainerStats(ctx, filter) {
		if err != nil {
			return found, fmt.Errorf("asking the runtime for writable layers: %w", err)
		}
		found[stats.GetAttributes().GetId()] = stats.GetWritableLayer()
	}
	return found, nil
}

// addStorage adds to stats, whose containers are those of running.
func (p *Provider) addStorage(ctx context.Context, stats *statsapi.PodStats, pod *v1.Pod, running []container, writable layers) error {
	podDir, err := poddir.Path(p.opts.RootDir, pod.UID)
	if err != nil {
		return err
	}
	total, err := filesystem(p.opts.RootDir)
	if err != nil {
		return err
	}
	var bytes, inodes uint64
	total.UsedBytes, total.InodesUsed, stats.EphemeralStorage = &bytes, &inodes, total
	count := func(part *statsapi.FsStats) {
		if part != nil && part.UsedBytes != nil {
			bytes += *part.UsedBytes
		}
		if part != nil && part.InodesUsed != nil {
			inodes += *part.InodesUsed
		}
	}
	var errs []error
	measure := func(dir string) *statsapi.FsStats {
		used, err := directoryUsage(ctx, dir)
		errs = append(errs, unlessGone(err))
		return used
	}

	logs := map[string]*statsapi.FsStats{} // by container name
	if name := poddir.LogsName(pod.Namespace, pod.Name, pod.UID); poddir.CheckName(name) == nil {
		dir := filepath.Join(p.opts.PodLogsDir, name)
		entries, err := os.ReadDir(dir)
		errs = append(errs, unlessGone(err))
		for _, entry := range entries {
			if entry.IsDir() {
				logs[entry.Name()] = measure(filepath.Join(dir, entry.Name()))
				count(logs[entry.Name()])
			}
		}
	}
	for i, c := range running {
		stats.Containers[i].Logs = logs[c.name]
		if layer := writable[c.id]; layer != nil {
			rootfs, err := runtimeFilesystem(layer)
			stats.Containers[i].Rootfs, errs = rootfs, append(errs, err)
			count(rootfs)
		}
	}
	for _, volume := range pod.Spec.Volumes {
		plugin, onDisk := volumeKind(volume.VolumeSource)
		if plugin == "" || poddir.CheckName(volume.Name) != nil {
			continue
		}
		if used := measure(filepath.Join(podDir, "volumes", "kubernetes.io~"+plugin, volume.Name)); used != nil {
			stats.VolumeStats = append(stats.VolumeStats, statsapi.VolumeStats{Name: volume.Name, FsStats: *used})
			if onDisk {
				count(used)
			}
		}
	}
	// Containers can write to this file.
	if info, err := os.Lstat(filepath.Join(podDir, "etc-hosts")); err == nil {
		bytes, inodes = bytes+uint64(info.Size()), inodes+1
	}
	return errors.Join(errs...)
}

// volumeKind names the directory for volumes of a kind that lasts as long as the
// pod, and says whether they count as ephemeral storage.
func volumeKind(source v1.VolumeSource) (plugin string, onDisk bool) {
	switch {
	case source.EmptyDir != nil:
		return "empty-dir", source.EmptyDir.Medium == v1.StorageMediumDefault
	case source.ConfigMap != nil:
		return "configmap", true
	case source.Secret != nil:
		return "secret", false
	case source.DownwardAPI != nil:
		return "downward-api", false
	case source.Projected != nil:
		return "projected", false
	}
	return "", false
}

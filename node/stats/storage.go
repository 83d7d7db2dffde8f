package stats

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	kubelettypes "k8s.io/kubelet/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/fsusage"
	"github.com/nodekit/nodekit/internal/poddir"
	"github.com/nodekit/nodekit/internal/projectquota"
)

// NodeStorage returns the node's root filesystem and those of the runtime.
func (p *Provider) NodeStorage(ctx context.Context) (statsapi.NodeStats, error) {
	runtime, runtimeErr := p.runtimeStorage(ctx)
	root, rootErr := fsusage.Of(p.opts.RootDir)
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
	stats, err := fsusage.Of(used.GetFsId().GetMountpoint())
	if err != nil {
		stats = &statsapi.FsStats{}
	}
	stats.Time = runtimeTime(used.GetTimestamp())
	stats.UsedBytes, stats.InodesUsed = reported(used.GetUsedBytes()).pointer(), reported(used.GetInodesUsed()).pointer()
	return stats, unlessGone(err)
}

// PodStorage returns what a pod keeps on the node: its volumes, and the writable
// layer and logs of each instance of its containers, running or not. A container's
// logs include its termination messages. The pod's ephemeral storage is the sum of
// those, without volumes in memory. Volumes that outlive the pod are not measured.
//
// It walks the pod's directories at each call, so its cost grows with the number of its files.
// Writable layers are as the runtime last measured them, plus the files that it
// keeps for a container elsewhere, such as resolv.conf.
func (p *Provider) PodStorage(ctx context.Context, pod *v1.Pod) (statsapi.PodStats, error) {
	stats := statsapi.PodStats{PodRef: reference(pod)}
	var containers []container
	if snapshot := p.pods.Get(pod.UID); snapshot != nil {
		containers = runningContainers(snapshot.Status)
	}
	writable, err := p.writableLayers(ctx, &runtimeapi.ContainerStatsFilter{
		LabelSelector: map[string]string{kubelettypes.KubernetesPodUIDLabel: string(pod.UID)},
	})
	containers = append(containers, writable.besides(pod.UID, containers)...)
	for _, c := range containers {
		stats.Containers = append(stats.Containers, c.stats(&usage{}))
	}
	walk := func(dir string) (*statsapi.FsStats, error) { return p.usageUnlessHung(ctx, dir) }
	err = errors.Join(err, p.addStorage(&stats, pod, containers, writable, walk))

	counted := sets.New[string]() // A sandbox's files are in all its containers.
	for i, c := range containers {
		rootfs := stats.Containers[i].Rootfs
		if rootfs == nil || stats.EphemeralStorage == nil {
			continue
		}
		for _, path := range p.runtimeFiles(ctx, c.id) {
			if used, _ := walk(path); used != nil && !counted.Has(path) {
				counted.Insert(path)
				addUsed(rootfs, used)
				addUsed(stats.EphemeralStorage, used)
			}
		}
	}
	return stats, err
}

// usageUnlessHung is [directoryUsage] for a directory on which a pod may have mounted FUSE or
// NFS. One whose server does not answer must not keep the node from evicting.
func (p *Provider) usageUnlessHung(ctx context.Context, dir string) (*statsapi.FsStats, error) {
	// This is long, since a volume that is passed over may cost another pod its life.
	const limit = 10 * time.Second
	_, err := background.Within(&p.hungFilesystems, dir, limit, func() (*statsapi.FsStats, error) { return p.statfs(dir) })
	if err != nil {
		return nil, fmt.Errorf("measuring %s: %w", dir, err)
	}
	return directoryUsage(ctx, dir)
}

// layers are containers' writable layers, by pod.
type layers map[types.UID][]layer

type layer struct {
	container
	usage *runtimeapi.FilesystemUsage
}

func (p *Provider) writableLayers(ctx context.Context, filter *runtimeapi.ContainerStatsFilter) (layers, error) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	found := layers{}
	for stats, err := range p.runtime.ContainerStats(ctx, filter) {
		if err != nil {
			return found, fmt.Errorf("asking for writable layers: %w: %w", nodekit.ErrRuntimeUnavailable, err)
		}
		if usage := stats.GetWritableLayer(); usage != nil {
			attributes := stats.GetAttributes()
			uid := types.UID(attributes.GetLabels()[kubelettypes.KubernetesPodUIDLabel])
			found[uid] = append(found[uid], layer{container{name: attributes.GetMetadata().GetName(), id: attributes.GetId()}, usage})
		}
	}
	return found, nil
}

// besides returns a pod's containers that have a layer and are not among the known ones.
func (l layers) besides(uid types.UID, known []container) (others []container) {
	for _, layer := range l[uid] {
		if indexOf(known, layer.id) < 0 {
			others = append(others, layer.container)
		}
	}
	return others
}

func indexOf(containers []container, id string) int {
	return slices.IndexFunc(containers, func(c container) bool { return c.id == id })
}

// addUsed adds what a part, which may be nil, takes to a total.
func addUsed(total, part *statsapi.FsStats) {
	if part == nil {
		return
	}
	total.UsedBytes = new(ptr.Deref(total.UsedBytes, 0) + ptr.Deref(part.UsedBytes, 0))
	total.InodesUsed = new(ptr.Deref(total.InodesUsed, 0) + ptr.Deref(part.InodesUsed, 0))
}

// A measureFunc says what a directory takes, as [directoryUsage] does.
type measureFunc func(dir string) (*statsapi.FsStats, error)

// addStorage adds to stats, whose containers are the listed ones. The pod's other
// containers count towards its total only. There is no total while a part is not yet walked.
func (p *Provider) addStorage(stats *statsapi.PodStats, pod *v1.Pod, listed []container, writable layers, measure measureFunc) error {
	podDir, err := poddir.Path(p.opts.RootDir, pod.UID)
	if err != nil {
		return err
	}
	total, err := fsusage.Of(p.opts.RootDir)
	if err != nil {
		return err
	}
	total.UsedBytes = new(uint64)
	total.InodesUsed = new(uint64)

	logs, complete, err := p.logsOf(pod, podDir, measure)
	errs := []error{err}
	for _, used := range logs {
		addUsed(total, used)
	}
	for i, c := range listed {
		stats.Containers[i].Logs = logs[c.name]
		delete(logs, c.name) // They count for one instance only.
	}
	for _, layer := range writable[pod.UID] {
		rootfs, err := runtimeFilesystem(layer.usage)
		errs = append(errs, err)
		addUsed(total, rootfs)
		if i := indexOf(listed, layer.id); i >= 0 {
			stats.Containers[i].Rootfs = rootfs
		}
	}
	for _, volume := range pod.Spec.Volumes {
		plugin, onDisk := volumeKind(volume.VolumeSource)
		if plugin == "" || poddir.CheckName(volume.Name) != nil {
			continue
		}
		used, err := volumeUsage(pod, volume.EmptyDir, filepath.Join(podDir, "volumes", "kubernetes.io~"+plugin, volume.Name), measure)
		if errors.Is(err, errNotYetWalked) {
			complete = complete && !onDisk
			continue
		}
		errs = append(errs, unlessGone(err))
		if used == nil {
			continue
		}
		stats.VolumeStats = append(stats.VolumeStats, statsapi.VolumeStats{Name: volume.Name, FsStats: *used})
		if !onDisk {
			continue
		}
		addUsed(total, used)
		if used.Time.Before(&total.Time) { // The total is as old as its oldest walk.
			total.Time = used.Time
		}
	}
	// Containers can write to this file.
	hosts, _ := measure(filepath.Join(podDir, "etc-hosts"))
	addUsed(total, hosts)
	if complete {
		stats.EphemeralStorage = total
	}
	return errors.Join(errs...)
}

// volumeUsage goes by the volume's project quota if it has one, and else walks it.
func volumeUsage(pod *v1.Pod, emptyDir *v1.EmptyDirVolumeSource, dir string, measure measureFunc) (*statsapi.FsStats, error) {
	if !projectquota.Suits(pod, emptyDir) {
		return measure(dir)
	}
	used, ok := projectquota.Of(dir)
	if !ok {
		return measure(dir)
	}
	// Of the project's own directory, the file system would give the project's figures.
	stats, err := fsusage.Of(filepath.Dir(dir))
	if err != nil {
		return nil, err
	}
	stats.UsedBytes, stats.InodesUsed = &used.Bytes, &used.Inodes
	return stats, nil
}

// logsOf measures each container's logs and termination messages, by its name. They are
// complete unless some are left out because they are not yet walked.
func (p *Provider) logsOf(pod *v1.Pod, podDir string, measure measureFunc) (logs map[string]*statsapi.FsStats, complete bool, _ error) {
	parents := []string{filepath.Join(podDir, "containers")}
	if name := poddir.LogsName(pod.Namespace, pod.Name, pod.UID); poddir.CheckName(name) == nil {
		parents = slices.Insert(parents, 0, filepath.Join(p.opts.PodLogsDir, name))
	}
	logs = map[string]*statsapi.FsStats{}
	var errs []error
	var incomplete []string
	for _, parent := range parents {
		entries, err := os.ReadDir(parent)
		errs = append(errs, unlessGone(err))
		for _, entry := range entries {
			if !entry.IsDir() {
				continue
			}
			used, err := measure(filepath.Join(parent, entry.Name()))
			if errors.Is(err, errNotYetWalked) {
				incomplete = append(incomplete, entry.Name())
				continue
			}
			errs = append(errs, unlessGone(err))
			if sum := logs[entry.Name()]; sum != nil {
				addUsed(sum, used)
			} else {
				logs[entry.Name()] = used
			}
		}
	}
	for _, name := range incomplete {
		delete(logs, name)
	}
	return logs, len(incomplete) == 0, errors.Join(errs...)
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

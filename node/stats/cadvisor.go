package stats

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// ContainerMetrics returns the series of /metrics/cadvisor, with cAdvisor's names and
// labels. A figure that the kernel does not keep has no series. Failures are as for
// [Provider.ResourceMetrics].
//
// As there, the node, the cgroups of system containers and of classes of pods, and
// each pod have series too, with empty container and image labels. A pod's network
// series have an image and no container.
func (p *Provider) ContainerMetrics() prometheus.Collector {
	c := cadvisorFamilies{&collector[*cadvisorScrape]{measure: p.measureEverything}}
	c.addCPU()
	c.addMemory()
	c.addPressure()
	c.addProcesses()
	c.addNetwork()
	c.addDiskIO()
	c.addFilesystems()
	c.addMachine()
	c.addErrorFlag("container_scrape_error", "1 if some usage could not be read, or else 0.", func(s *cadvisorScrape) error { return s.err })
	return c.collector
}

var (
	subjectLabels = []string{"container", "id", "image", "name", "namespace", "pod"}
	machineLabels = []string{"boot_id", "machine_id", "system_uuid"}
)

// cadvisorScrape is all that one scrape has measured.
type cadvisorScrape struct {
	// subjects begins with the node.
	subjects    []*subject
	networks    []network
	devices     blockDevices
	filesystems []filesystem
	err         error

	machine    labels
	topology   topology
	memory     machineMemory
	machineErr error
}

// A subject is a cgroup, or a container that has none.
type subject struct {
	labels labels
	*usage
	started time.Time // zero if unknown
	// These are known only for a container.
	processes figure
	openFiles
}

type network struct {
	labels labels
	traffic
}

// identity is the values of a subject's labels.
type identity struct{ cgroup, namespace, pod, container, containerID, image string }

func (i identity) labels() labels {
	return newLabels(subjectLabels, i.container, i.cgroup, i.image, i.containerID, i.namespace, i.pod)
}

func (p *Provider) measureEverything() (*cadvisorScrape, error) {
	s := &cadvisorScrape{}
	errs := []error{p.measureNode(s), p.measureSharedCgroups(s)}
	pods, err := p.samplePods(context.Background(), everything)
	errs = append(errs, err)
	for _, pod := range pods {
		errs = append(errs, p.measurePod(s, pod))
	}
	s.err = errors.Join(errs...)
	s.machineErr = p.measureMachine(s)
	return s, errors.Join(s.err, s.machineErr)
}

func (p *Provider) measureNode(s *cadvisorScrape) error {
	node := identity{cgroup: "/"}.labels()
	root, rootErr := p.rootUsage(everything)
	booted, bootErr := p.bootTime()
	s.subjects = append(s.subjects, &subject{labels: node, usage: &root, started: booted})
	host, networkErr := newTraffic(p.proc.NetDev())
	s.networks = append(s.networks, network{node, host})

	var devicesErr, filesystemsErr error
	s.devices, devicesErr = p.blockDevices()
	s.filesystems, filesystemsErr = p.filesystems(s.devices)
	return errors.Join(rootErr, bootErr, networkErr, unlessGone(devicesErr), unlessGone(filesystemsErr))
}

// measureSharedCgroups measures those above pods and those of system containers, each once.
func (p *Provider) measureSharedCgroups(s *cadvisorScrape) error {
	cgroups := slices.AppendSeq(append([]string{p.opts.PodsCgroup}, p.opts.QOSCgroups...), maps.Values(p.systemCgroups()))
	slices.Sort(cgroups)
	var errs []error
	for _, cgroup := range slices.Compact(cgroups) {
		if cgroup == "" || cgroup == "/" {
			continue
		}
		used, err := p.cgroups.usage(cgroup, everything)
		errs = append(errs, unlessGone(err))
		s.subjects = append(s.subjects, &subject{labels: identity{cgroup: cgroup}.labels(), usage: &used})
	}
	return errors.Join(errs...)
}

func (p *Provider) measurePod(s *cadvisorScrape, sample *podSample) error {
	pod := identity{cgroup: sample.cgroup, namespace: sample.pod.Namespace, pod: sample.pod.Name}
	s.subjects = append(s.subjects, &subject{labels: pod.labels(), usage: &sample.usage, started: sample.started})
	listErr := p.listProcesses(sample)
	for i := range sample.containers {
		c := &sample.containers[i]
		s.subjects = append(s.subjects, &subject{
			labels:    identity{c.cgroup, pod.namespace, pod.pod, c.name, c.id, c.image}.labels(),
			usage:     &c.usage,
			started:   c.started,
			processes: figure{uint64(len(c.pids)), len(c.pids) > 0},
			openFiles: p.openFilesOf(c.pids),
		})
	}
	// Dashboards tell a pod's traffic from the node's by its having an image. It must not depend on
	// which containers run, or a rate would count the same traffic under two series.
	if containers := sample.pod.Spec.Containers; len(containers) > 0 {
		pod.image = containers[0].Image
	}
	carried, networkErr := p.podTraffic(sample)
	s.networks = append(s.networks, network{pod.labels(), carried})
	return errors.Join(listErr, networkErr)
}

func (p *Provider) measureMachine(s *cadvisorScrape) error {
	info := p.opts.NodeInfo()
	s.machine = newLabels(machineLabels, info.BootID, info.MachineID, info.SystemUUID)
	var topologyErr, memoryErr error
	s.topology, topologyErr = p.currentTopology()
	s.memory, memoryErr = p.machineMemory()
	return errors.Join(topologyErr, memoryErr)
}

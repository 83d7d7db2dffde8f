package heartbeat

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	netutils "k8s.io/utils/net"

	"github.com/nodekit/nodekit/internal/backoff"
)

const (
	// runtimeTimeout bounds each call, and runtimeGrace is how long the runtime may
	// be silent, as when it restarts, before the node is not ready.
	runtimeTimeout, runtimeGrace = 10 * time.Second, 30 * time.Second
	// settleTime is how long a Node that was Ready stays so while a restarted agent
	// finds its feet.
	settleTime = 10 * time.Second
	// pressureGrace is how long a pressure that the Node had before the start
	// lasts with no word of it.
	pressureGrace = time.Minute

	imageInterval    = 30 * time.Second
	maxNamesPerImage = 5
)

// rechecks paces the checks while something is wrong.
var rechecks = backoff.Policy{Initial: 25 * time.Millisecond, Max: time.Second}

// monitor gathers the facts that change. Only the goroutine of Run uses it.
type monitor struct {
	*Heartbeat
	log logr.Logger

	started, answered time.Time
	status            *RuntimeStatus
	sentCIDRs         []netip.Prefix
	imagesDue, ipsDue time.Time
	lastCIDRErr       string
}

func (h *Heartbeat) monitor(ctx context.Context) {
	m := &monitor{Heartbeat: h, log: logr.FromContextOrDiscard(ctx), started: time.Now()}
	for _, ip := range h.opts.NodeIPs {
		if !ip.IsUnspecified() && !h.network.has(ip) {
			m.log.Info("The node IP is not on any of the host's interfaces", "ip", ip)
		}
	}
	var recheck time.Duration
	for {
		cidrs := m.podCIDRs()
		wait := h.opts.UpdateInterval
		if m.check(ctx, cidrs) {
			recheck = 0
		} else {
			recheck = rechecks.Next(recheck)
			wait = min(wait, recheck)
		}
		if !m.pause(ctx, wait, cidrs) {
			return
		}
		if !slices.Equal(cidrs, m.podCIDRs()) {
			recheck = 0
		}
	}
}

// pause waits for d or for the pod CIDRs to change, and returns false if ctx ends.
func (m *monitor) pause(ctx context.Context, d time.Duration, cidrs []netip.Prefix) bool {
	due := time.After(d)
	for {
		changed := m.Changed()
		if !slices.Equal(cidrs, m.podCIDRs()) {
			return ctx.Err() == nil
		}
		select {
		case <-ctx.Done():
			return false
		case <-due:
			return true
		case <-changed:
		}
	}
}

func (m *monitor) podCIDRs() (cidrs []netip.Prefix) {
	for _, text := range m.Node().Spec.PodCIDRs {
		// The API server takes leading zeros, and netip doesn't.
		if _, subnet, err := netutils.ParseCIDRSloppy(text); err == nil {
			text = subnet.String()
		}
		if cidr, err := netip.ParsePrefix(text); err == nil {
			cidrs = append(cidrs, cidr)
		}
	}
	if len(cidrs) == 0 {
		return m.opts.PodCIDRs
	}
	return cidrs
}

// check publishes the current facts, and reports whether all is well.
func (m *monitor) check(ctx context.Context, cidrs []netip.Prefix) bool {
	cidrsSent := m.sendPodCIDRs(ctx, cidrs)
	statusErr := m.askRuntime(ctx)
	if ctx.Err() != nil {
		return false
	}
	notReady := m.faults(statusErr)
	var wasNotReady error
	m.update(func() {
		f := &m.facts
		wasNotReady, f.notReady = f.notReady, notReady
		f.settling = f.settling && notReady != nil && time.Since(m.started) < settleTime
		for i := range f.pressure {
			if time.Since(m.started) >= pressureGrace {
				f.pressure[i] = cmp.Or(f.pressure[i], v1.ConditionFalse)
			}
		}
		if m.status != nil {
			f.runtime, f.networkErr = m.status, m.status.NetworkNotReady
		}
	})
	if notReady == nil && wasNotReady != nil {
		m.log.Info("The node is ready")
	} else if message(notReady) != message(wasNotReady) {
		m.log.Info("The node is not ready", "reason", message(notReady))
	}

	if statusErr == nil {
		m.checkImages(ctx)
	}
	m.checkIPs(ctx)
	return notReady == nil && statusErr == nil && cidrsSent
}

func (m *monitor) askRuntime(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	status, err := m.runtime.Status(ctx)
	if err == nil {
		m.status, m.answered = &status, time.Now()
	}
	return err
}

// faults returns everything that keeps the node from being ready, or nil.
func (m *monitor) faults(statusErr error) error {
	if statusErr != nil && (m.status == nil || time.Since(m.answered) > runtimeGrace) {
		return fmt.Errorf("container runtime is down: %w", statusErr)
	}
	var faults []string
	if err := m.status.NotReady; err != nil {
		faults = append(faults, "container runtime not ready: "+err.Error())
	}
	if err := m.status.NetworkNotReady; err != nil {
		faults = append(faults, "container runtime network not ready: "+err.Error())
	}
	if m.opts.Healthy != nil {
		if err := m.opts.Healthy(); err != nil {
			faults = append(faults, err.Error())
		}
	}
	if len(faults) == 0 {
		return nil
	}
	return errors.New(strings.Join(faults, "; "))
}

// sendPodCIDRs reports whether the runtime has the CIDRs, or needs none.
func (m *monitor) sendPodCIDRs(ctx context.Context, cidrs []netip.Prefix) bool {
	setter, ok := m.runtime.(PodCIDRSetter)
	if !ok || len(cidrs) == 0 || slices.Equal(cidrs, m.sentCIDRs) {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	err := setter.SetPodCIDRs(ctx, cidrs)
	if err == nil {
		m.sentCIDRs = cidrs
	} else if err.Error() != m.lastCIDRErr {
		m.log.Error(err, "Failed to give the pod CIDRs to the runtime", "cidrs", cidrs)
	}
	m.lastCIDRErr = message(err)
	return err == nil
}

func (m *monitor) checkImages(ctx context.Context) {
	lister, ok := m.runtime.(ImageLister)
	if m.nodes == nil || time.Now().Before(m.imagesDue) {
		return
	}
	m.imagesDue = time.Now().Add(imageInterval)
	var images []v1.ContainerImage
	if ok && m.opts.MaxImages != 0 {
		ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
		defer cancel()
		var err error
		if images, err = lister.Images(ctx); err != nil {
			m.log.Error(err, "Failed to list images for the node's status")
			return
		}
	}
	images = largest(images, int(m.opts.MaxImages))
	m.update(func() { m.facts.images = images })
}

// largest returns up to limit images, never nil. Their order doesn't depend on the
// runtime's, or a shuffled list would count as a change.
func largest(images []v1.ContainerImage, limit int) []v1.ContainerImage {
	slices.SortFunc(images, func(a, b v1.ContainerImage) int {
		return cmp.Or(cmp.Compare(b.SizeBytes, a.SizeBytes), slices.Compare(a.Names, b.Names))
	})
	if limit >= 0 {
		images = images[:min(limit, len(images))]
	}
	kept := make([]v1.ContainerImage, len(images))
	for i, image := range images {
		kept[i] = v1.ContainerImage{Names: image.Names[:min(len(image.Names), maxNamesPerImage)], SizeBytes: image.SizeBytes}
	}
	return kept
}

// checkIPs chooses an address again if the host had none, or has lost it.
func (m *monitor) checkIPs(ctx context.Context) {
	if explicit(m.opts.NodeIPs) || time.Now().Before(m.ipsDue) {
		return
	}
	m.ipsDue = time.Now().Add(m.opts.UpdateInterval)
	// No other goroutine writes facts.ips, so reading it needs no lock.
	if ips := m.facts.ips; len(ips) > 0 && m.network.has(ips[0]) {
		return
	}
	if ips := chooseIPs(ctx, m.name, m.opts.NodeIPs, m.network); len(ips) > 0 {
		m.update(func() { m.facts.ips = ips })
	} else if len(m.HostIPs()) == 0 {
		m.log.V(1).Info("The host has no usable IP address yet")
	}
}

package criclient

import (
	"context"
	"errors"
	"iter"
	"sync"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

type (
	containerListing      = listing[runtimeapi.Container, *runtimeapi.Container]
	sandboxListing        = listing[runtimeapi.PodSandbox, *runtimeapi.PodSandbox]
	containerStatsListing = listing[runtimeapi.ContainerStats, *runtimeapi.ContainerStats]
	sandboxStatsListing   = listing[runtimeapi.PodSandboxStats, *runtimeapi.PodSandboxStats]
	sandboxMetricsListing = listing[runtimeapi.PodSandboxMetrics, *runtimeapi.PodSandboxMetrics]
	imageListing          = listing[runtimeapi.Image, *runtimeapi.Image]
)

// Containers lists the containers that match filter, which may be nil.
//
// A list that is too large is split by state, and a state that is too large by
// sandbox, which relies on CRI's rule that no container outlives its sandbox.
// The list is partial only if one sandbox has too much in one state, or if the
// sandboxes are needed and their own list is partial.
func (c *Client) Containers(ctx context.Context, filter *runtimeapi.ContainerFilter) iter.Seq2[*runtimeapi.Container, error] {
	return list("containers", (*runtimeapi.Container).GetId, func(l *containerListing) error {
		sandboxIDs := sync.OnceValues(func() ([]string, error) { return c.sandboxIDs(ctx) })
		return c.containersByState(ctx, l, filter, func(part *runtimeapi.ContainerFilter) error {
			if part.GetPodSandboxId() != "" || part.GetId() != "" {
				return errIndivisible
			}
			ids, err := sandboxIDs()
			return l.fetchEach(ctx, ids, err, func(id string) listCall {
				return c.containersCall(&runtimeapi.ContainerFilter{PodSandboxId: id, State: part.GetState(), LabelSelector: part.GetLabelSelector()})
			})
		})
	})
}

// containersByState fetches a list whole or else state by state, and hands the
// filter of each state that is still too large to split.
func (c *Client) containersByState(ctx context.Context, l *containerListing, filter *runtimeapi.ContainerFilter, split func(*runtimeapi.ContainerFilter) error) error {
	return l.fetch(ctx, c.containersCall(filter), func() error {
		if filter.GetState() != nil {
			return split(filter)
		}
		// In the order of a container's life, so that one which changes state
		// between two calls is met twice rather than never.
		for _, state := range []runtimeapi.ContainerState{
			runtimeapi.ContainerState_CONTAINER_CREATED,
			runtimeapi.ContainerState_CONTAINER_RUNNING,
			runtimeapi.ContainerState_CONTAINER_UNKNOWN,
			runtimeapi.ContainerState_CONTAINER_EXITED,
		} {
			part := &runtimeapi.ContainerFilter{
				Id:            filter.GetId(),
				PodSandboxId:  filter.GetPodSandboxId(),
				LabelSelector: filter.GetLabelSelector(),
				State:         &runtimeapi.ContainerStateValue{State: state},
			}
			if err := c.containersByState(ctx, l, part, split); err != nil {
				return err
			}
		}
		return nil
	})
}

// Sandboxes lists the pod sandboxes that match filter, which may be nil.
//
// A list that is too large is split by state. If a state is too large, the list
// is partial: of that state it has only the sandboxes that some listable
// container names. One pod's sandboxes can still be listed by label.
func (c *Client) Sandboxes(ctx context.Context, filter *runtimeapi.PodSandboxFilter) iter.Seq2[*runtimeapi.PodSandbox, error] {
	return list("sandboxes", (*runtimeapi.PodSandbox).GetId, func(l *sandboxListing) error {
		named := sync.OnceValues(func() ([]string, error) { return c.sandboxIDsOfContainers(ctx) })
		inState := func(state *runtimeapi.PodSandboxStateValue, id string) listCall {
			return c.sandboxesCall(&runtimeapi.PodSandboxFilter{Id: id, State: state, LabelSelector: filter.GetLabelSelector()})
		}
		salvage := func(state *runtimeapi.PodSandboxStateValue) error {
			if filter.GetId() == "" {
				ids, err := named()
				if err := l.fetchEach(ctx, ids, err, func(id string) listCall { return inState(state, id) }); err != nil {
					return err
				}
			}
			return errIndivisible // a sandbox with no containers is not found
		}
		return l.fetch(ctx, c.sandboxesCall(filter), func() error {
			if filter.GetState() != nil {
				return salvage(filter.GetState())
			}
			// In the order of a sandbox's life, as for containers.
			for _, state := range []*runtimeapi.PodSandboxStateValue{
				{State: runtimeapi.PodSandboxState_SANDBOX_READY},
				{State: runtimeapi.PodSandboxState_SANDBOX_NOTREADY},
			} {
				if err := l.fetch(ctx, inState(state, filter.GetId()), func() error { return salvage(state) }); err != nil {
					return err
				}
			}
			return nil
		})
	})
}

func (c *Client) sandboxIDs(ctx context.Context) ([]string, error) {
	return collectIDs(c.Sandboxes(ctx, nil), (*runtimeapi.PodSandbox).GetId)
}

// sandboxIDsOfContainers finds sandboxes without listing them.
func (c *Client) sandboxIDsOfContainers(ctx context.Context) ([]string, error) {
	containers := list("containers", (*runtimeapi.Container).GetId, func(l *containerListing) error {
		return c.containersByState(ctx, l, nil, func(*runtimeapi.ContainerFilter) error { return errIndivisible })
	})
	ids, err := collectIDs(containers, (*runtimeapi.Container).GetPodSandboxId)
	if errors.Is(err, ErrPartialList) {
		return ids, nil // the caller takes them as partial anyway
	}
	return ids, err
}

// ContainerStats lists the resource usage of the containers that match filter,
// which may be nil. A list that is too large is split by sandbox.
func (c *Client) ContainerStats(ctx context.Context, filter *runtimeapi.ContainerStatsFilter) iter.Seq2[*runtimeapi.ContainerStats, error] {
	id := func(s *runtimeapi.ContainerStats) string { return s.GetAttributes().GetId() }
	return list("container stats", id, func(l *containerStatsListing) error {
		return l.fetch(ctx, c.containerStatsCall(filter), func() error {
			if filter.GetPodSandboxId() != "" || filter.GetId() != "" {
				return errIndivisible
			}
			ids, err := c.sandboxIDs(ctx)
			return l.fetchEach(ctx, ids, err, func(id string) listCall {
				return c.containerStatsCall(&runtimeapi.ContainerStatsFilter{PodSandboxId: id, LabelSelector: filter.GetLabelSelector()})
			})
		})
	})
}

// SandboxStats lists the resource usage of the sandboxes that match filter,
// which may be nil. A list that is too large is split by sandbox.
func (c *Client) SandboxStats(ctx context.Context, filter *runtimeapi.PodSandboxStatsFilter) iter.Seq2[*runtimeapi.PodSandboxStats, error] {
	id := func(s *runtimeapi.PodSandboxStats) string { return s.GetAttributes().GetId() }
	return list("sandbox stats", id, func(l *sandboxStatsListing) error {
		return l.fetch(ctx, c.sandboxStatsCall(filter), func() error {
			if filter.GetId() != "" {
				return errIndivisible
			}
			ids, err := c.sandboxIDs(ctx)
			return l.fetchEach(ctx, ids, err, func(id string) listCall {
				return c.sandboxStatsCall(&runtimeapi.PodSandboxStatsFilter{Id: id, LabelSelector: filter.GetLabelSelector()})
			})
		})
	})
}

// SandboxMetrics lists the metrics of every sandbox. CRI has no filter for
// them, so a list that is too large is partial. Older runtimes, containerd 1.6
// among them, have no such metrics and answer Unimplemented.
func (c *Client) SandboxMetrics(ctx context.Context) iter.Seq2[*runtimeapi.PodSandboxMetrics, error] {
	return list("sandbox metrics", (*runtimeapi.PodSandboxMetrics).GetPodSandboxId, func(l *sandboxMetricsListing) error {
		return l.fetch(ctx, c.sandboxMetricsCall(), indivisible)
	})
}

// Images lists images. The filter may be nil, and containerd ignores it:
// look up one image with ImageStatus. A list that is too large is partial.
func (c *Client) Images(ctx context.Context, filter *runtimeapi.ImageFilter) iter.Seq2[*runtimeapi.Image, error] {
	return list("images", (*runtimeapi.Image).GetId, func(l *imageListing) error {
		return l.fetch(ctx, c.imagesCall(filter), indivisible)
	})
}

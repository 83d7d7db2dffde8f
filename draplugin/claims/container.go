package claims

import (
	"context"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/nodekit/nodekit"
)

// grant is a device that a container has, and where it comes from.
type grant struct {
	device
	part *part
}

// grants lists each device once, however many of the references cover it. The pod may be nil.
func (p *pod) grants(refs []containerReference) []grant {
	if p == nil {
		return nil
	}
	var grants []grant
	for _, c := range p.claims {
		for _, part := range c.parts {
			for _, d := range part.devices {
				if slices.ContainsFunc(refs, func(ref containerReference) bool { return ref.claim == c.name.Name && ref.covers(d) }) {
					grants = append(grants, grant{d, part})
				}
			}
		}
	}
	return grants
}

// ConfigureContainer adds the CDI devices of the claims and requests that the container names.
func (m *Manager) ConfigureContainer(ctx context.Context, args nodekit.ContainerArgs) error {
	refs := containerReferences(args.Pod, args.Container)
	if len(refs) == 0 {
		return nil
	}
	m.mu.Lock()
	p := m.pods[args.Pod.UID]
	missing := slices.IndexFunc(refs, func(ref containerReference) bool {
		c := p.claim(ref.claim)
		return c == nil || slices.ContainsFunc(c.parts, func(p *part) bool { return p.state != prepared })
	})
	grants := p.grants(refs)
	m.mu.Unlock()
	if missing >= 0 {
		return fmt.Errorf("ResourceClaim %s is not prepared", refs[missing].claim)
	}

	names := cdiNames(grants)
	if err := m.checkCDI(ctx, names); err != nil {
		return err
	}
	args.Options.CDIDevices = append(args.Options.CDIDevices, names...)
	return nil
}

// cdiNames lists each name once, in the drivers' order.
func cdiNames(grants []grant) []string {
	var names []string
	seen := map[string]bool{}
	for _, g := range grants {
		for _, name := range g.CDIDeviceIDs {
			if !seen[name] {
				seen[name] = true
				names = append(names, name)
			}
		}
	}
	return names
}

func (m *Manager) checkCDI(ctx context.Context, names []string) error {
	if len(names) > 0 && m.opts.CheckCDI != nil {
		if err := m.opts.CheckCDI(ctx); err != nil {
			return fmt.Errorf("the container needs CDI device %s: %w", names[0], err)
		}
	}
	return nil
}

// DynamicResources returns a container's devices as the PodResources API shows
// them, from when its claims are prepared until they are released. The result is
// the caller's.
func (m *Manager) DynamicResources(pod *v1.Pod, container *v1.Container) []*podresourcesapi.DynamicResource {
	m.mu.Lock()
	grants := m.pods[pod.UID].grants(containerReferences(pod, container))
	m.mu.Unlock()

	var claims []*podresourcesapi.DynamicResource
	for i, g := range grants {
		if c := g.part.claim; i == 0 || c != grants[i-1].part.claim {
			claims = append(claims, &podresourcesapi.DynamicResource{ClaimNamespace: c.name.Namespace, ClaimName: c.name.Name})
		}
		resource := &podresourcesapi.ClaimResource{DriverName: g.part.driver, PoolName: g.PoolName, DeviceName: g.DeviceName}
		if g.ShareID != nil {
			resource.ShareId = new(*g.ShareID)
		}
		for _, name := range g.CDIDeviceIDs {
			resource.CdiDevices = append(resource.CdiDevices, &podresourcesapi.CDIDevice{Name: name})
		}
		last := claims[len(claims)-1]
		last.ClaimResources = append(last.ClaimResources, resource)
	}
	return claims
}

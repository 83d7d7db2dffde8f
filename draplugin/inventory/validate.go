package inventory

import (
	"errors"
	"fmt"
	"strings"

	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/validation"
)

// The limits of one driver's inventory.
const (
	MaxDevices = 32768
	// MaxBytes limits the inventory as it is sent.
	MaxBytes = 16 << 20

	maxPools      = 256
	maxSlices     = 2048
	maxSliceBytes = 1 << 20
)

// Validate checks the limits, the names, and what no API server can: that a
// pool's slices agree with each other. The error names the pool and the device.
// The rest, such as the form of attributes, is for the API server to judge.
//
// The limits are [MaxDevices], [MaxBytes], 256 pools, and 2048 slices of 1 MiB each.
func Validate(pools []Pool) error {
	var total size
	for _, pool := range pools {
		if err := total.addPool(len(pool.Slices)); err != nil {
			return err
		}
		for i := range pool.Slices {
			if err := total.addSlice(pool.Slices[i].Size(), len(pool.Slices[i].Devices)); err != nil {
				return fmt.Errorf("pool %.253q, slice %d: %w", pool.Name, i, err)
			}
		}
	}
	seen := map[string]bool{}
	for _, pool := range pools {
		if seen[pool.Name] {
			return fmt.Errorf("pool %q is listed twice", pool.Name)
		}
		seen[pool.Name] = true
		if err := validatePool(pool); err != nil {
			return fmt.Errorf("pool %.253q: %w", pool.Name, err)
		}
	}
	return nil
}

// size counts an inventory against the limits.
type size struct{ pools, slices, devices, bytes int }

func (s *size) addPool(slices int) error {
	s.pools++
	s.slices += slices
	return checkLimits(limit{s.pools, maxPools, "pools"}, limit{s.slices, maxSlices, "slices"})
}

func (s *size) addSlice(bytes, devices int) error {
	s.bytes += bytes
	s.devices += devices
	return checkLimits(limit{bytes, maxSliceBytes, "bytes in one slice"}, limit{s.bytes, MaxBytes, "bytes"}, limit{s.devices, MaxDevices, "devices"})
}

type limit struct {
	have, most int
	unit       string
}

func checkLimits(limits ...limit) error {
	for _, l := range limits {
		if l.have > l.most {
			return fmt.Errorf("the inventory has more than %d %s", l.most, l.unit)
		}
	}
	return nil
}

func validatePool(pool Pool) error {
	if len(pool.Name) > resourcev1.PoolNameMaxLength {
		return fmt.Errorf("the name is longer than %d bytes", resourcev1.PoolNameMaxLength)
	}
	for part := range strings.SplitSeq(pool.Name, "/") {
		if len(validation.IsDNS1123Subdomain(part)) > 0 {
			return errors.New("the name must be lower-case DNS names, separated by slashes")
		}
	}
	counterSets := map[string]resourcev1.CounterSet{}
	for i := range pool.Slices {
		if err := validateSlice(&pool.Slices[i]); err != nil {
			return fmt.Errorf("slice %d: %w", i, err)
		}
		for _, set := range pool.Slices[i].SharedCounters {
			if _, ok := counterSets[set.Name]; ok {
				return fmt.Errorf("counter set %.63q is listed twice", set.Name)
			}
			counterSets[set.Name] = set
		}
	}
	seen := map[string]bool{}
	for i, slice := range pool.Slices {
		for _, device := range slice.Devices {
			if seen[device.Name] {
				return fmt.Errorf("device %q is listed twice", device.Name)
			}
			seen[device.Name] = true
			if err := validateDevice(device, counterSets); err != nil {
				return fmt.Errorf("device %.253q: %w", device.Name, err)
			}
		}
		if !fits(slice.Devices) {
			most := deviceLimit(slice.Devices)
			return fmt.Errorf("slice %d: device %q is past the API's limit of %d in one slice", i, slice.Devices[most].Name, most)
		}
	}
	return nil
}

func validateSlice(s *resourcev1.ResourceSliceSpec) error {
	switch {
	case s.Driver != "" || s.Pool != resourcev1.ResourcePool{}:
		return errors.New("driver and pool must be left for the agent to fill in")
	case s.NodeName != nil || s.NodeSelector != nil || s.AllNodes != nil || s.PerDeviceNodeSelection != nil:
		return errors.New("nodeName, nodeSelector, allNodes and perDeviceNodeSelection must be unset: a node can publish only its own devices")
	}
	return nil
}

func validateDevice(d resourcev1.Device, counterSets map[string]resourcev1.CounterSet) error {
	switch {
	case len(validation.IsDNS1123Label(d.Name)) > 0:
		return errors.New("the name must be a lower-case DNS label")
	case d.NodeName != nil || d.NodeSelector != nil || d.AllNodes != nil:
		return errors.New("nodeName, nodeSelector and allNodes must be unset: a node can publish only its own devices")
	}
	for _, use := range d.ConsumesCounters {
		set, ok := counterSets[use.CounterSet]
		if !ok {
			return fmt.Errorf("the pool has no counter set %.63q", use.CounterSet)
		}
		for name := range use.Counters {
			if _, ok := set.Counters[name]; !ok {
				return fmt.Errorf("counter set %.63q has no counter %.63q", set.Name, name)
			}
		}
	}
	return nil
}

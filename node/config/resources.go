package config

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/cpuset"

	"github.com/nodekit/nodekit/node/eviction"
)

var signals = []eviction.Signal{
	"memory.available", "allocatableMemory.available", "pid.available",
	"nodefs.available", "nodefs.inodesFree",
	"imagefs.available", "imagefs.inodesFree",
	"containerfs.available", "containerfs.inodesFree",
}

// Reserved returns how much of a node's capacity is not for pods: both
// reservations, and the hard eviction thresholds for memory and storage.
func (c *Config) Reserved(capacity v1.ResourceList) v1.ResourceList {
	reserved := make(v1.ResourceList)
	for name, signal := range map[v1.ResourceName]eviction.Signal{
		v1.ResourceMemory:           "memory.available",
		v1.ResourceEphemeralStorage: "nodefs.available",
	} {
		if c.allocatableIgnoresEviction {
			break
		}
		total := capacity[name]
		reserved[name] = *resource.NewQuantity(c.hardLevels[signal].Of(total.Value()), resource.BinarySI)
	}
	for _, reservation := range []v1.ResourceList{c.SystemReservedResources, c.KubeReservedResources} {
		for name, amount := range reservation {
			sum := reserved[name]
			sum.Add(amount)
			reserved[name] = sum
		}
	}
	return reserved
}

func (c *Config) parseResources(r *report) {
	c.SystemReservedResources = parseReservation("systemReserved", c.SystemReserved, r)
	c.KubeReservedResources = parseReservation("kubeReserved", c.KubeReserved, r)
	c.parseEviction(r)
	c.parseQOSReserved(r)

	var err error
	if c.ReservedCPUs, err = parseCPUs(c.ReservedSystemCPUs); err != nil {
		r.errorf("reservedSystemCPUs", `%q is not a list of CPUs, such as "0-1,8": %w`, c.ReservedSystemCPUs, err)
	} else if !c.ReservedCPUs.IsEmpty() {
		c.SystemReservedResources[v1.ResourceCPU] = *resource.NewQuantity(int64(c.ReservedCPUs.Size()), resource.DecimalSI)
		delete(c.KubeReservedResources, v1.ResourceCPU)
	}

	size, err := parseAmount(c.ContainerLogMaxSize)
	if err != nil {
		r.errorf("containerLogMaxSize", "%w", err)
	}
	c.ContainerLogMaxBytes = size.Value()
}

func (c *Config) parseQOSReserved(r *report) {
	for _, name := range slices.Sorted(maps.Keys(c.QOSReserved)) {
		path, text := "qosReserved."+name, c.QOSReserved[name]
		number, isPercentage := strings.CutSuffix(text, "%")
		percent, err := strconv.Atoi(number)
		switch {
		case name != string(v1.ResourceMemory):
			r.errorf(path, "only memory can be reserved")
		case !isPercentage || err != nil || percent < 0 || percent > 100:
			r.errorf(path, "%q is not a percentage from 0%% to 100%%", text)
		case c.Enabled(qosReserved):
			c.QOSReservedMemory = percent
		}
	}
}

// parseCPUs bounds the numbers first, because cpuset.Parse spells ranges out.
func parseCPUs(text string) (cpuset.CPUSet, error) {
	const kernelMaxCPUs = 8192
	for number := range strings.FieldsFuncSeq(text, func(c rune) bool { return c == ',' || c == '-' }) {
		if n, _ := strconv.Atoi(number); n >= kernelMaxCPUs {
			return cpuset.CPUSet{}, fmt.Errorf("numbers must be below %d", kernelMaxCPUs)
		}
	}
	return cpuset.Parse(text)
}

func parseReservation(path string, amounts map[string]string, r *report) v1.ResourceList {
	reservation := make(v1.ResourceList)
	for _, key := range slices.Sorted(maps.Keys(amounts)) {
		name := v1.ResourceName(key)
		oneOf(r, path+"."+key, name, v1.ResourceCPU, v1.ResourceMemory, v1.ResourceEphemeralStorage, "pid")
		amount, err := parseAmount(amounts[key])
		if err != nil {
			r.errorf(path+"."+key, "%w", err)
		}
		reservation[name] = amount
	}
	return reservation
}

// parseAmount parses a quantity from zero to one exbibyte.
func parseAmount(text string) (resource.Quantity, error) {
	// Parsing or comparing 1e999999999 would take minutes.
	if _, exponent, ok := strings.Cut(strings.ToLower(text), "e"); ok && len(exponent) > len("-18") {
		return resource.Quantity{}, fmt.Errorf(`%q is not a quantity, such as "100Mi"`, text)
	}
	amount, err := resource.ParseQuantity(text)
	switch {
	case err != nil:
		return resource.Quantity{}, fmt.Errorf(`%q is not a quantity, such as "100Mi"`, text)
	case amount.Sign() < 0 || amount.CmpInt64(1<<60) > 0:
		return resource.Quantity{}, fmt.Errorf("must be from 0 to 1Ei, not %q", text)
	}
	return amount, nil
}

func parseLevels(path string, texts map[string]string, r *report) map[eviction.Signal]eviction.Level {
	thresholds := make(map[eviction.Signal]eviction.Level)
	for _, key := range slices.Sorted(maps.Keys(texts)) {
		oneOf(r, path+"."+key, eviction.Signal(key), signals...)
		if texts[key] == "0%" || texts[key] == "100%" {
			continue
		}
		threshold, err := parseLevel(texts[key])
		if err != nil {
			r.errorf(path+"."+key, "%w", err)
		}
		thresholds[eviction.Signal(key)] = threshold
	}
	return thresholds
}

func parseLevel(text string) (eviction.Level, error) {
	number, relative := strings.CutSuffix(text, "%")
	if !relative {
		amount, err := parseAmount(text)
		return eviction.Level{Amount: amount.Value()}, err
	}
	if percent, err := strconv.ParseFloat(number, 32); err == nil && percent >= 0 && percent <= 100 {
		return eviction.Level{Fraction: float32(percent) / 100}, nil
	}
	return eviction.Level{}, fmt.Errorf("must be from 0%% to 100%%, not %q", text)
}

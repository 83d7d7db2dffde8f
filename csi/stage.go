package csi

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/nodekit/nodekit/internal/poddir"
)

// stage has the driver make the volume ready for all pods of the node.
func (m *Manager) stage(ctx context.Context, v *volume, j job) outcome {
	o := m.callStage(ctx, v, j)
	if o.err != nil && o.hadNoEffect && j.before == undone {
		// If the files stayed, the next agent would only make a call too many.
		o.hadNoEffect = isVacant(v.stagingPath) && m.removeStagingFiles(v) == nil
	}
	return o
}

func (m *Manager) callStage(ctx context.Context, v *volume, j job) outcome {
	s := j.source
	if err := j.driver.checkSource(s); err != nil {
		return withoutEffect(err)
	}
	secrets, err := m.readSecret(ctx, s.stageSecret)
	if err != nil {
		return withoutEffect(err)
	}
	if err := errors.Join(m.writeStagingRecord(v, j.label), makeDirs(v.stagingPath)); err != nil {
		return withoutEffect(err)
	}
	o := j.driver.call(ctx, stage, valuesOf(secrets), func(ctx context.Context) error {
		_, err := j.driver.client.NodeStageVolume(ctx, &csiapi.NodeStageVolumeRequest{
			VolumeId:          v.handle,
			PublishContext:    v.publishContext,
			StagingTargetPath: v.stagingPath,
			VolumeCapability:  j.capability(),
			Secrets:           secrets,
			VolumeContext:     s.attributes,
		})
		return err
	})
	if o.err == nil {
		v.stagedAs, o.err = presenceAt(v.stagingPath)
	}
	return o
}

func (m *Manager) writeStagingRecord(v *volume, label string) error {
	r := record{Driver: v.driver, Handle: v.handle, Label: label}
	if v.isBlock() {
		r.Name, r.Node, r.Attachment = v.blockName, m.nodeName, m.attachmentName(v.volumeID)
	}
	return r.write(m.stagingRecord(v))
}

func (m *Manager) stagingRecord(v *volume) string {
	if v.isBlock() {
		return m.paths.record(location{name: v.blockName, block: true})
	}
	return beside(v.stagingPath, recordName)
}

// unstage succeeds only if the volume is certain to be gone from the node.
func (m *Manager) unstage(ctx context.Context, v *volume, j job) error {
	if j.driver.has(csiapi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME) {
		if err := m.checkUnreferenced(v); err != nil {
			return err
		}
		o := j.driver.call(ctx, unstage, nil, func(ctx context.Context) error {
			_, err := j.driver.client.NodeUnstageVolume(ctx, &csiapi.NodeUnstageVolumeRequest{VolumeId: v.handle, StagingTargetPath: v.stagingPath})
			return unlessGone(err, v.stagingPath)
		})
		if o.err != nil {
			return o.err
		}
	}
	if err := checkUnmounted(v.stagingPath, unstage, v.driver); err != nil {
		return err
	}
	return m.removeStagingFiles(v)
}

// checkUnreferenced returns an error if the staged volume is mounted elsewhere too. The
// driver would undo only its own mount, and the disk would be detached while in use.
func (m *Manager) checkUnreferenced(v *volume) error {
	table, err := readMountTable()
	if err != nil {
		return err
	}
	// Volumes of a file server may share a file system, so the driver's others don't count.
	// These are parts of paths, because the root directory may be visible in several places.
	others := []string{layout{"/"}.plugin() + "/"}
	m.change(func() {
		for _, other := range m.volumes {
			for _, p := range other.publications {
				if other != v && other.driver == v.driver {
					others = append(others, filepath.Join(poddir.Parent("/"), string(p.pod))+"/")
				}
			}
		}
	})
	for _, point := range table.referencesTo(v.stagingPath) {
		if !slices.ContainsFunc(others, func(part string) bool { return strings.Contains(point, part) }) {
			return fmt.Errorf("%s of CSI driver %s is put off: volume %q is still mounted at %s", unstage, v.driver, v.handle, point)
		}
	}
	return nil
}

// removeStagingFiles removes the record after the staging path, which must not be found without it.
func (m *Manager) removeStagingFiles(v *volume) error {
	if err := removeEach(v.stagingPath); err != nil {
		return err
	}
	file := m.stagingRecord(v)
	if err := removeRecord(file); err != nil {
		return err
	}
	if name := v.blockName; name != "" {
		return removeEach(filepath.Dir(file), m.paths.devices("publish", name), m.paths.devices(name, "dev"), m.paths.devices(name))
	}
	return removeEach(filepath.Dir(file))
}

package testbed

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Every runtime has these images. None of them can be pulled.
const (
	// BusyboxImage has sh, httpd, wget, nc and the rest in /bin. Its /etc/image holds "1".
	BusyboxImage = "nodekit.test/busybox:1"
	// OtherBusyboxImage has another ID, and its /etc/image holds "2".
	OtherBusyboxImage = "nodekit.test/busybox:2"
	// PauseImage is the sandbox image.
	PauseImage = "nodekit.test/pause:1"
)

var standardImages = []Image{
	{Name: BusyboxImage, Files: map[string]File{"/etc/image": {Content: "1"}}},
	{Name: OtherBusyboxImage, Files: map[string]File{"/etc/image": {Content: "2"}}},
	{Name: PauseImage, Config: oci.Config{User: "65535:65535", Entrypoint: []string{"sleep", "2147483647"}}},
}

// Image describes an image: busybox, with more files on top. Equal descriptions give equal IDs,
// whatever their names.
type Image struct {
	// Name includes a registry and a tag, such as "nodekit.test/web:1".
	Name string
	// Files are keyed by absolute path.
	Files map[string]File
	// Config holds the user, entrypoint, environment and so on. PATH is /bin unless it says otherwise.
	Config oci.Config
}

// File is a regular file in an [Image].
type File struct {
	Content    string
	Executable bool
}

// Import loads images into the runtime, as if it had pulled them.
func (r *Runtime) Import(t TB, images ...Image) {
	t.Helper()
	built := map[name.Reference]oci.Image{}
	for _, image := range images {
		tag, err := name.NewTag(image.Name, name.StrictValidation)
		must(t, err)
		built[tag] = image.build(t)
	}
	file, err := os.CreateTemp(r.dir, "images-*.tar")
	must(t, err)
	defer os.Remove(file.Name())
	must(t, errors.Join(tarball.MultiRefWrite(built, file), file.Close()))
	r.Ctr(t, "images", "import", "--local", file.Name())

	// The CRI plugin learns of imports through events.
	for tag, image := range built {
		id, err := image.ConfigName()
		must(t, err)
		eventually(t, "the CRI to list "+tag.String(), r.process.Load(), func(ctx context.Context) error {
			status, err := r.CRI.ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: tag.String()}})
			if got := status.GetImage().GetId(); err == nil && got != id.String() {
				return fmt.Errorf("its ID is %q, not %q", got, id)
			}
			return err
		})
	}
}

func (i Image) build(t TB) oci.Image {
	t.Helper()
	config := *i.Config.DeepCopy()
	if !slices.ContainsFunc(config.Env, func(v string) bool { return strings.HasPrefix(v, "PATH=") }) {
		config.Env = append(config.Env, "PATH=/bin")
	}
	image, err := mutate.ConfigFile(empty.Image, &oci.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: oci.RootFS{Type: "layers"}, Config: config,
	})
	must(t, err)
	layers := []oci.Layer{sharedBusyboxLayer.get(t, busyboxLayer)}
	if len(i.Files) > 0 {
		layers = append(layers, newLayer(t, nil, i.Files, nil))
	}
	image, err = mutate.AppendLayers(image, layers...)
	must(t, err)
	return image
}

var sharedBusyboxLayer shared[oci.Layer]

func busyboxLayer(t TB) oci.Layer {
	t.Helper()
	path := tool(t, "bin/busybox")
	binary, err := os.ReadFile(path)
	must(t, err)
	applets, err := command(path, "--list").output()
	must(t, err)
	links := map[string]string{}
	for applet := range strings.FieldsSeq(applets) {
		if applet != "busybox" {
			links["/bin/"+applet] = "busybox"
		}
	}
	return newLayer(t, map[string]int64{"/bin": 0o755, "/etc": 0o755, "/root": 0o700, "/tmp": 0o1777}, map[string]File{
		"/bin/busybox": {Content: string(binary), Executable: true},
		"/etc/passwd":  {Content: "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"},
		"/etc/group":   {Content: "root:x:0:\nnobody:x:65534:\n"},
	}, links)
}

// newLayer packs directories (with their modes), files and symbolic links (with their targets).
func newLayer(t TB, dirs map[string]int64, files map[string]File, links map[string]string) oci.Layer {
	t.Helper()
	var packed bytes.Buffer
	zipper, err := gzip.NewWriterLevel(&packed, gzip.BestSpeed)
	must(t, err)
	archive := tar.NewWriter(zipper)
	add := func(header tar.Header, content string) {
		header.Name, header.Size = strings.TrimPrefix(header.Name, "/"), int64(len(content))
		must(t, archive.WriteHeader(&header))
		_, err := io.WriteString(archive, content)
		must(t, err)
	}
	for _, path := range slices.Sorted(maps.Keys(dirs)) {
		add(tar.Header{Typeflag: tar.TypeDir, Name: path, Mode: dirs[path]}, "")
	}
	for _, path := range slices.Sorted(maps.Keys(files)) {
		header := tar.Header{Typeflag: tar.TypeReg, Name: path, Mode: 0o644}
		if files[path].Executable {
			header.Mode = 0o755
		}
		add(header, files[path].Content)
	}
	for _, path := range slices.Sorted(maps.Keys(links)) {
		add(tar.Header{Typeflag: tar.TypeSymlink, Name: path, Linkname: links[path], Mode: 0o777}, "")
	}
	must(t, errors.Join(archive.Close(), zipper.Close()))
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) {
		return io.NopCloser(bytes.NewReader(packed.Bytes())), nil
	})
	must(t, err)
	return layer
}

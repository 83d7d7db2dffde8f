package source

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"

	goyaml "go.yaml.in/yaml/v2"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apimachinery/pkg/util/yaml"
	strictjson "sigs.k8s.io/json"

	"github.com/nodekit/nodekit"
)

// manifest is the content of a good file, and the static pod that it describes.
type manifest struct {
	content []byte
	pod     *v1.Pod
	// hash is the same for manifests that differ only in how they are written.
	hash string
	// ignored names the fields that a Pod doesn't have, and repeated keys.
	ignored []error
}

func parseManifest(content []byte, nodeName string) (*manifest, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(encoding.UTF8Validator), content)
	if err != nil {
		return nil, fmt.Errorf("the file must be saved as UTF-8: %w", err)
	}
	document, err := onlyDocument(text)
	if err != nil {
		return nil, err
	}
	var tree map[string]any
	if err := strictjson.UnmarshalCaseSensitivePreserveInts(document, &tree); err != nil {
		return nil, errors.New("the file must hold a Pod, but holds a list or plain text")
	}
	for _, want := range [][2]string{{"kind", "Pod"}, {"apiVersion", "v1"}} {
		if got, ok := tree[want[0]]; !ok {
			return nil, field.Required(field.NewPath(want[0]), "must be "+want[1])
		} else if got != want[1] {
			return nil, field.NotSupported(field.NewPath(want[0]), got, want[1:])
		}
	}
	delete(tree, "status")
	if err := boundQuantities(field.NewPath("spec"), tree["spec"], false); err != nil {
		return nil, err
	}
	// Hashing the data, and not the Go value, keeps a pod's UID the same when a
	// later release knows more fields or defaults.
	canonical, err := json.Marshal(tree)
	if err != nil {
		return nil, err
	}
	sum := sha256.Sum256(slices.Concat([]byte(nodeName), []byte{0}, canonical))
	m := &manifest{content: content, pod: &v1.Pod{}, hash: hex.EncodeToString(sum[:16])}

	if m.ignored, err = strictjson.UnmarshalStrict(canonical, m.pod); err != nil {
		return nil, blame(nil, tree, func(root any) any { return root }, err)
	}
	m.ignored = append(m.ignored, repeatedKeys(text)...)
	if m.pod.Name == "" {
		return nil, field.Required(field.NewPath("metadata", "name"), "")
	}
	makeStatic(m.pod, nodeName, m.hash)
	setDefaults(m.pod)
	if err := validate(m.pod); err != nil {
		return nil, err
	}
	return m, nil
}

// onlyDocument returns, as JSON, the one document of a file that isn't empty.
func onlyDocument(text []byte) (json.RawMessage, error) {
	decoder := yaml.NewYAMLOrJSONDecoder(bytes.NewReader(text), len(text))
	var only json.RawMessage
	for {
		var document json.RawMessage
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF) && only == nil:
			return nil, errors.New("the file is empty")
		case errors.Is(err, io.EOF):
			return only, nil
		case err != nil:
			return nil, err
		case len(document) == 0 || string(document) == "null":
		case only != nil:
			return nil, errors.New("the file holds several documents, but each pod needs a file of its own")
		default:
			only = document
		}
	}
}

// repeatedKeys reports the values that a later key of the same name has replaced.
func repeatedKeys(text []byte) (errs []error) {
	if repeats, ok := errors.AsType[*goyaml.TypeError](goyaml.UnmarshalStrict(text, new(any))); ok {
		for _, repeat := range repeats.Errors[:min(len(repeats.Errors), maxReported)] {
			errs = append(errs, fmt.Errorf("%s; the last value counts", repeat))
		}
	}
	return errs
}

// costlyQuantity matches what would take minutes to parse or round, such as 1e-999999999.
var costlyQuantity = regexp.MustCompile(`[eE][-+]?[0-9]{3}|[0-9]{64}`)

// boundQuantities refuses costly quantities before they are decoded.
func boundQuantities(path *field.Path, value any, isQuantity bool) error {
	switch value := value.(type) {
	case string:
		if isQuantity && costlyQuantity.MatchString(value) {
			return field.Invalid(path, field.OmitValueType{}, "is too large or too precise")
		}
	case []any:
		for i, item := range value {
			if err := boundQuantities(path.Index(i), item, isQuantity); err != nil {
				return err
			}
		}
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(value)) {
			holds := slices.Contains([]string{"limits", "requests", "overhead", "sizeLimit", "divisor"}, key)
			if err := boundQuantities(path.Child(key), value[key], isQuantity || holds); err != nil {
				return err
			}
		}
	}
	return nil
}

// blame adds the path of the value at fault to a decoding error, for a quantity
// or a time doesn't say where it stood. The value is at path, and embed makes a
// pod that has nothing else.
func blame(path *field.Path, value any, embed func(any) any, err error) error {
	decode := func(value any) error {
		data, err := json.Marshal(embed(value))
		if err != nil {
			return err
		}
		return strictjson.UnmarshalCaseSensitivePreserveInts(data, &v1.Pod{})
	}
	switch value := value.(type) {
	case map[string]any:
		if decode(map[string]any{}) != nil {
			break
		}
		for _, key := range slices.Sorted(maps.Keys(value)) {
			if err := decode(map[string]any{key: value[key]}); err != nil {
				return blame(path.Child(key), value[key], func(v any) any { return embed(map[string]any{key: v}) }, err)
			}
		}
	case []any:
		if decode([]any{}) != nil {
			break
		}
		for i, item := range value {
			if err := decode([]any{item}); err != nil {
				return blame(path.Index(i), item, func(v any) any { return embed([]any{v}) }, err)
			}
		}
	}
	return fmt.Errorf("%s: %w", path, err)
}

// makeStatic binds a pod to the node, and drops what only an API server may set.
func makeStatic(pod *v1.Pod, nodeName, hash string) {
	pod.TypeMeta = metav1.TypeMeta{}
	pod.ObjectMeta = metav1.ObjectMeta{
		Namespace: pod.Namespace, Name: pod.Name + "-" + strings.ToLower(nodeName), UID: pod.UID,
		Labels: pod.Labels, Annotations: pod.Annotations,
	}
	fill(&pod.Namespace, metav1.NamespaceDefault)
	setUID(pod, cmp.Or(pod.UID, types.UID(hash)))
	delete(pod.Annotations, v1.MirrorPodAnnotationKey)
	pod.Spec.NodeName = nodeName

	// Evicting the mirror would achieve nothing.
	always := v1.Toleration{Operator: v1.TolerationOpExists, Effect: v1.TaintEffectNoExecute}
	pod.Spec.Tolerations = append(slices.DeleteFunc(pod.Spec.Tolerations, func(t v1.Toleration) bool {
		return t.MatchToleration(&always)
	}), always)
}

func setUID(pod *v1.Pod, uid types.UID) {
	pod.UID = uid
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, nodekit.HashAnnotation, string(uid))
}

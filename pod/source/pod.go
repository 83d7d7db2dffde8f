package source

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation/field"
	strictjson "sigs.k8s.io/json"

	"github.com/nodekit/nodekit"
)

// staticPod is one pod of a manifest, with its defaults.
type staticPod struct {
	pod *v1.Pod
	// hash is the same for pods that differ only in how they are written, and in
	// what else their manifests hold.
	hash string
	// ownUID is the one that its manifest sets, or else its hash. The pod has another
	// if it was adopted.
	ownUID types.UID
	// renew means that an outdated pod runs under its UID, and must end before it starts.
	renew bool
}

// setsUID reports whether the manifest has a metadata.uid, which outlasts its edits.
func (p *staticPod) setsUID() bool { return p.ownUID != types.UID(p.hash) }

// adoptedUID returns "" if the pod has its own.
func (p *staticPod) adoptedUID() types.UID {
	if p.pod.UID == p.ownUID {
		return ""
	}
	return p.pod.UID
}

// parsePod makes a static pod of a Pod's data, which is yet to be validated. It also
// names the fields that a Pod doesn't have.
func parsePod(tree map[string]any, nodeName string, source nodekit.PodSource) (p *staticPod, unknown []error, err error) {
	delete(tree, "status")
	if err := boundQuantities(field.NewPath("spec"), tree["spec"], false); err != nil {
		return nil, nil, err
	}
	// Hashing the data, and not the Go value, keeps a pod's UID the same when a
	// later release knows more fields or defaults.
	canonical, err := json.Marshal(tree)
	if err != nil {
		return nil, nil, err
	}
	p = &staticPod{pod: &v1.Pod{}, hash: hashPod(canonical, nodeName, source)}

	if unknown, err = strictjson.UnmarshalStrict(canonical, p.pod); err != nil {
		return nil, nil, blame(nil, tree, func(root any) any { return root }, err)
	}
	if p.pod.Name == "" {
		return nil, nil, field.Required(field.NewPath("metadata", "name"), "")
	}
	makeStatic(p.pod, nodeName, p.hash)
	if source != nodekit.SourceHTTP { // as with the kubelet
		tolerateNoExecute(p.pod)
	}
	setDefaults(p.pod)
	p.ownUID = p.pod.UID
	return p, unknown, nil
}

// hashPod tells the URL's pods from the files', because a pod's source can't change while
// it runs. The URL itself is left out, so that a new address or token restarts nothing.
func hashPod(canonical []byte, nodeName string, source nodekit.PodSource) string {
	data := slices.Concat([]byte(nodeName), []byte{0}, canonical)
	if source == nodekit.SourceHTTP {
		data = append(data, source...)
	}
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:16])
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
}

// tolerateNoExecute keeps a pod's mirror from being evicted, which would achieve nothing.
func tolerateNoExecute(pod *v1.Pod) {
	always := v1.Toleration{Operator: v1.TolerationOpExists, Effect: v1.TaintEffectNoExecute}
	pod.Spec.Tolerations = append(slices.DeleteFunc(pod.Spec.Tolerations, func(t v1.Toleration) bool {
		return t.MatchToleration(&always)
	}), always)
}

func setUID(pod *v1.Pod, uid types.UID) {
	pod.UID = uid
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, nodekit.HashAnnotation, string(uid))
}

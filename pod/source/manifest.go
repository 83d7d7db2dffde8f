package source

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	goyaml "go.yaml.in/yaml/v2"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apimachinery/pkg/util/yaml"
	strictjson "sigs.k8s.io/json"

	"github.com/nodekit/nodekit"
)

// maxManifestPods bounds the pods of one manifest, and so its documents too.
const maxManifestPods = 1000

var errTooManyPods = fmt.Errorf("the manifest holds more than %d pods or documents", maxManifestPods)

// manifest is the content of a good file or of a good answer from the URL, and the
// static pods that it describes.
type manifest struct {
	content []byte
	pods    []*staticPod
	// ignored names the fields that a Pod doesn't have, and repeated keys.
	ignored []error
	// lenient means that it comes from parseLeniently.
	lenient bool
}

// podData is a Pod that is yet to be decoded.
type podData struct {
	// place starts a message about it, as in "document 2: items[0]: ". It is empty
	// for a Pod that is the whole manifest.
	place string
	tree  map[string]any
}

// parseManifest refuses the whole manifest if any of its pods is bad. A slip in one
// document may have swallowed the next, so the rest can't be taken for all there is.
func parseManifest(content []byte, nodeName string, source nodekit.PodSource) (*manifest, error) {
	m := &manifest{content: content}
	if len(content) == 0 && source == nodekit.SourceHTTP {
		return m, nil // This is how a server tells a kubelet to run nothing.
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(encoding.UTF8Validator), content)
	if err != nil {
		return nil, fmt.Errorf("the manifest must be saved as UTF-8: %w", err)
	}
	found, err := findPods(text)
	if err != nil {
		return nil, err
	}
	names, uids := sets.New[types.NamespacedName](), sets.New[types.UID]()
	for _, data := range found {
		p, unknown, err := parsePod(data.tree, nodeName, source)
		if err == nil {
			err = validate(p.pod)
		}
		switch {
		case err != nil:
			return nil, fmt.Errorf("%s%w", data.place, err)
		case names.Has(nameOf(p.pod)):
			return nil, fmt.Errorf("%smetadata.name: pod %s is described twice", data.place, nameOf(p.pod))
		case uids.Has(p.pod.UID):
			return nil, fmt.Errorf("%smetadata.uid: %s is used twice", data.place, p.pod.UID)
		}
		names.Insert(nameOf(p.pod))
		uids.Insert(p.pod.UID)
		m.pods = append(m.pods, p)
		for _, err := range unknown {
			m.ignored = append(m.ignored, fmt.Errorf("%s%w", data.place, err))
		}
	}
	m.ignored = append(m.ignored, repeatedKeys(text)...)
	return m, nil
}

// parseLeniently reads a manifest as a kubelet does: its first document, and nothing after
// that. It validates nothing, because each kubelet has rules of its own. The result is
// fit to run only if a kubelet is known to have accepted it. It is nil if there is no pod.
func parseLeniently(content []byte, nodeName string, source nodekit.PodSource) *manifest {
	document, err := yaml.ToJSON(content)
	if err != nil {
		return nil
	}
	found, err := podsOfDocument(document, "")
	if err != nil || len(found) == 0 {
		return nil
	}
	m := &manifest{content: content, lenient: true}
	for _, data := range found {
		p, _, err := parsePod(data.tree, nodeName, source)
		if err != nil {
			return nil
		}
		m.pods = append(m.pods, p)
	}
	return m
}

// findPods returns the Pods of all documents, in order.
func findPods(text []byte) ([]podData, error) {
	documents, err := splitDocuments(text)
	if err != nil {
		return nil, err
	}
	var all []podData
	for i, document := range documents {
		place := ""
		if len(documents) > 1 {
			place = fmt.Sprintf("document %d: ", i+1)
		}
		found, err := podsOfDocument(document, place)
		if err != nil {
			return nil, fmt.Errorf("%s%w", place, err)
		}
		if all = append(all, found...); len(all) > maxManifestPods {
			return nil, errTooManyPods
		}
	}
	return all, nil
}

// lineBreaks makes YAML's three alike. The decoder would miss a separator after a lone CR,
// and drop the documents that follow.
var lineBreaks = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// splitDocuments returns, as JSON, the documents that aren't empty. There must be one.
func splitDocuments(text []byte) (documents []json.RawMessage, err error) {
	decoder := yaml.NewYAMLOrJSONDecoder(strings.NewReader(lineBreaks.Replace(string(text))), len(text))
	for {
		var document json.RawMessage
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF) && documents == nil:
			return nil, errors.New("the manifest is empty")
		case errors.Is(err, io.EOF):
			return documents, nil
		case err != nil && documents == nil:
			return nil, err
		case err != nil:
			return nil, fmt.Errorf("document %d: %w", len(documents)+1, err)
		case len(document) == 0 || string(document) == "null":
		case len(documents) == maxManifestPods:
			return nil, errTooManyPods
		default:
			documents = append(documents, document)
		}
	}
}

// podsOfDocument returns a Pod, or the items of a List or a PodList.
func podsOfDocument(document json.RawMessage, place string) ([]podData, error) {
	var tree map[string]any
	if err := strictjson.UnmarshalCaseSensitivePreserveInts(document, &tree); err != nil {
		return nil, errors.New("the manifest must hold a Pod, a PodList or a List, but holds an array or plain text")
	}
	if err := checkType(nil, tree, "Pod", "PodList", "List"); err != nil {
		return nil, err
	}
	if tree["kind"] == "Pod" {
		return []podData{{place, tree}}, nil
	}

	path := field.NewPath("items")
	value, present := tree["items"]
	if !present {
		// A misspelt key must not stop every pod.
		return nil, field.Required(path, "write [] for no pods")
	}
	items, isArray := value.([]any)
	if !isArray && value != nil {
		return nil, field.TypeInvalid(path, field.OmitValueType{}, "must be an array")
	}
	if len(items) > maxManifestPods {
		return nil, errTooManyPods
	}
	var found []podData
	for i, item := range items {
		pod, isObject := item.(map[string]any)
		if !isObject {
			return nil, field.TypeInvalid(path.Index(i), field.OmitValueType{}, "must be a Pod")
		}
		if tree["kind"] == "PodList" {
			// Its items need not say what they are. Saying so for them keeps their hashes.
			setIfAbsent(pod, "kind", "Pod")
			setIfAbsent(pod, "apiVersion", "v1")
		}
		if err := checkType(path.Index(i), pod, "Pod"); err != nil {
			return nil, err
		}
		found = append(found, podData{fmt.Sprintf("%s%s: ", place, path.Index(i)), pod})
	}
	return found, nil
}

func setIfAbsent(tree map[string]any, key, value string) {
	if tree[key] == nil {
		tree[key] = value
	}
}

// checkType requires an object of v1, and of one of these kinds.
func checkType(path *field.Path, tree map[string]any, kinds ...string) error {
	if err := checkOneOf(path.Child("kind"), tree["kind"], kinds); err != nil {
		return err
	}
	return checkOneOf(path.Child("apiVersion"), tree["apiVersion"], []string{"v1"})
}

func checkOneOf(path *field.Path, value any, allowed []string) error {
	if value == nil {
		return field.Required(path, "such as "+allowed[0])
	}
	if text, _ := value.(string); !slices.Contains(allowed, text) {
		return field.NotSupported(path, value, allowed)
	}
	return nil
}

// repeatedKeys reports the values that a later key of the same name has replaced.
func repeatedKeys(text []byte) (errs []error) {
	decoder := goyaml.NewDecoder(bytes.NewReader(text))
	decoder.SetStrict(true)
	for len(errs) < maxReported {
		err := decoder.Decode(new(any))
		if err == nil {
			continue
		}
		repeats, ok := errors.AsType[*goyaml.TypeError](err)
		if !ok {
			return errs // This is the end, or JSON that isn't YAML.
		}
		for _, repeat := range repeats.Errors {
			errs = append(errs, fmt.Errorf("%s; the last value counts", repeat))
		}
	}
	return errs[:maxReported]
}

func namesOf(pods []*staticPod) sets.Set[types.NamespacedName] {
	names := make(sets.Set[types.NamespacedName], len(pods))
	for _, p := range pods {
		names.Insert(nameOf(p.pod))
	}
	return names
}

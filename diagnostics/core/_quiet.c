/* The fast path of a dropped log message: the level check, and the construction of a LazyString.
 *
 * This module is an optional optimization; quiet.py has the same behavior in Python. A message
 * that the verbosity may admit is always passed to the Python method. */

#define Py_LIMITED_API 0x030E0000
#include <Python.h>
#include <stddef.h>


/* GuardedMethod(function, slot, level, dropped_result) replaces `function` in a class. It returns
 * `dropped_result` without calling `function` if `level` is below the instance's `slot`. */

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *function;
    PyTypeObject *owner;        /* The class whose instances store the threshold in a slot. */
    Py_ssize_t slot_offset;     /* The offset of that slot in an instance. */
    PyObject *cached_threshold; /* The last threshold that was above a nonzero `level`, or NULL. */
    long level;                 /* 0 if the call's first argument is the level. */
    PyObject *dropped_result;   /* The return value of a call below the threshold. */
    int returns_none;           /* None is immortal, so it needs no new reference. */
    PyObject *method_type;      /* types.MethodType */
    PyObject *weak_references;  /* torch.compile takes weak references to what it traces. */
} GuardedMethod;

/* Return whether the call's level is below the threshold of the instance, args[0]. For unexpected
 * arguments return 0, so that the Python method handles them or raises. */
static int
is_dropped(GuardedMethod *self, PyObject *const *args, Py_ssize_t nargs)
{
    int overflow = 0;
    long level = self->level;
    if (nargs < (level ? 2 : 3)) {
        return 0;
    }
    if (!level) {
        if (!PyLong_CheckExact(args[1])) {
            return 0;
        }
        level = PyLong_AsLongAndOverflow(args[1], &overflow);
    }
    /* In the limited API, Py_TYPE is a function call. */
    PyTypeObject *type = args[0]->ob_type;
    if (type != self->owner && !PyType_IsSubtype(type, self->owner)) {
        return 0;
    }
    PyObject *threshold = *(PyObject **)((char *)args[0] + self->slot_offset);
    if (threshold == NULL || threshold == self->cached_threshold) {
        return threshold != NULL;
    }
    int is_below = !overflow && threshold->ob_type == &PyLong_Type
        && level < PyLong_AsLongAndOverflow(threshold, &overflow) && !overflow;
    if (is_below && self->level) {
        PyObject *previous = self->cached_threshold;
        self->cached_threshold = Py_NewRef(threshold);
        Py_XDECREF(previous);
    }
    return is_below;
}

static PyObject *
guarded_vectorcall(PyObject *object, PyObject *const *args, size_t nargsf, PyObject *kwnames)
{
    GuardedMethod *self = (GuardedMethod *)object;
    if (is_dropped(self, args, nargsf & ~PY_VECTORCALL_ARGUMENTS_OFFSET)) {
        return self->returns_none ? self->dropped_result : Py_NewRef(self->dropped_result);
    }
    return PyObject_Vectorcall(self->function, args, nargsf, kwnames);
}

/* Return a bound method, or the wrapped function if the attribute is read from the class. */
static PyObject *
guarded_descr_get(GuardedMethod *self, PyObject *instance, PyObject *owner)
{
    if (instance == NULL || instance == Py_None) {
        return Py_NewRef(self->function);
    }
    return PyObject_CallFunctionObjArgs(self->method_type, self, instance, NULL);
}

/* Delegate to the wrapped function, including __class__, so that inspect and mock see a function.
 * torch.compile traces `_torchdynamo_inline` instead, and would otherwise break the graph. */
static PyObject *
guarded_getattro(GuardedMethod *self, PyObject *name)
{
    if (PyUnicode_Check(name) && PyUnicode_EqualToUTF8(name, "_torchdynamo_inline")) {
        return Py_NewRef(self->function);
    }
    return PyObject_GetAttr(self->function, name);
}

/* Return the offset in an instance of the slot that the member descriptor `slot` reads, and set
 * `owner` to a reference that `slot` keeps alive. On failure, return -1 with an exception set. */
static Py_ssize_t
find_slot_offset(PyObject *slot, PyObject **owner)
{
    PyObject *name = PyObject_GetAttrString(slot, "__name__");
    *owner = name ? PyObject_GetAttrString(slot, "__objclass__") : NULL;
    PyMemberDef *member = *owner ? PyType_GetSlot((PyTypeObject *)*owner, Py_tp_members) : NULL;
    Py_ssize_t offset = -1;
    for (; member != NULL && member->name != NULL; member++) {
        if (member->type == Py_T_OBJECT_EX && PyUnicode_EqualToUTF8(name, member->name)) {
            offset = member->offset;
        }
    }
    Py_XDECREF(name);
    Py_XDECREF(*owner);
    if (offset < 0 && !PyErr_Occurred()) {
        PyErr_SetString(PyExc_TypeError, "slot must be the descriptor of a name in __slots__");
    }
    return offset;
}

static PyObject *
guarded_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *function, *slot, *owner, *dropped_result;
    long level;
    if (!PyArg_ParseTuple(args, "OO!lO", &function, &PyMemberDescr_Type, &slot, &level,
                          &dropped_result)) {
        return NULL;
    }
    Py_ssize_t offset = find_slot_offset(slot, &owner);
    if (offset < 0) {
        return NULL;
    }
    PyObject *types = PyImport_ImportModule("types");
    PyObject *method_type = types ? PyObject_GetAttrString(types, "MethodType") : NULL;
    GuardedMethod *self = method_type ? (GuardedMethod *)PyType_GenericAlloc(type, 0) : NULL;
    if (self != NULL) {
        self->vectorcall = guarded_vectorcall;
        self->function = Py_NewRef(function);
        self->owner = (PyTypeObject *)Py_NewRef(owner);
        self->slot_offset = offset;
        self->returns_none = dropped_result == Py_None;
        self->level = level;
        self->dropped_result = Py_NewRef(dropped_result);
        self->method_type = Py_NewRef(method_type);
    }
    Py_XDECREF(types);
    Py_XDECREF(method_type);
    return (PyObject *)self;
}

static int
guarded_traverse(GuardedMethod *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->function);
    Py_VISIT(self->owner);
    Py_VISIT(self->dropped_result);
    return 0;
}

/* There is no tp_clear, because a finalizer may still log. The class's dict breaks the cycle. */
static void
guarded_dealloc(GuardedMethod *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_GC_UnTrack(self);
    if (self->weak_references != NULL) {
        PyObject_ClearWeakRefs((PyObject *)self);
    }
    Py_DECREF(self->function);
    Py_DECREF(self->owner);
    Py_XDECREF(self->cached_threshold);
    Py_DECREF(self->dropped_result);
    Py_DECREF(self->method_type);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyMemberDef guarded_members[] = {
    {"__vectorcalloffset__", Py_T_PYSSIZET, offsetof(GuardedMethod, vectorcall), Py_READONLY},
    {"__weaklistoffset__", Py_T_PYSSIZET, offsetof(GuardedMethod, weak_references), Py_READONLY},
    {NULL},
};

static PyType_Slot guarded_slots[] = {
    {Py_tp_new, guarded_new},
    {Py_tp_call, PyVectorcall_Call},
    {Py_tp_descr_get, guarded_descr_get},
    {Py_tp_getattro, guarded_getattro},
    {Py_tp_members, guarded_members},
    {Py_tp_traverse, guarded_traverse},
    {Py_tp_dealloc, guarded_dealloc},
    {0, NULL},
};

/* With METHOD_DESCRIPTOR and IMMUTABLETYPE, `diagnostic.debug(...)` creates no bound method. */
static PyType_Spec guarded_spec = {
    .name = "diagnostics.core._quiet.GuardedMethod",
    .basicsize = sizeof(GuardedMethod),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL
        | Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = guarded_slots,
};


/* LazyString stores the argument tuple and the keyword dict. quiet.py adds its methods. */

typedef struct {
    PyObject_HEAD
    PyObject *arguments;
    PyObject *keywords;
} LazyString;

static int
lazy_init(LazyString *self, PyObject *args, PyObject *keywords)
{
    if (PyTuple_Size(args) == 0) {
        PyErr_SetString(PyExc_TypeError, "LazyString() needs a function as its first argument");
        return -1;
    }
    PyObject *old_arguments = self->arguments, *old_keywords = self->keywords;
    self->arguments = Py_NewRef(args);
    self->keywords = Py_NewRef(keywords ? keywords : Py_None);
    Py_XDECREF(old_arguments);
    Py_XDECREF(old_keywords);
    return 0;
}

static int
lazy_traverse(LazyString *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->arguments);
    Py_VISIT(self->keywords);
    return 0;
}

static int
lazy_clear(LazyString *self)
{
    Py_CLEAR(self->arguments);
    Py_CLEAR(self->keywords);
    return 0;
}

static void
lazy_dealloc(LazyString *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_GC_UnTrack(self);
    lazy_clear(self);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

/* Expose `function` as LazyString.__init__, for inspect, subclasses and torch.compile. Unlike
 * setattr, writing to the type's dict leaves lazy_init in the tp_init slot. */
static PyObject *
lazy_describe_init(PyObject *module, PyObject *function)
{
    PyObject *type = PyObject_GetAttrString(module, "LazyString");
    PyObject *members = type ? PyObject_GenericGetDict(type, NULL) : NULL;
    int status = members ? PyDict_SetItemString(members, "__init__", function) : -1;
    if (status == 0) {
        PyType_Modified((PyTypeObject *)type);
    }
    Py_XDECREF(type);
    Py_XDECREF(members);
    return status == 0 ? Py_NewRef(Py_None) : NULL;
}

static PyMemberDef lazy_members[] = {
    {"_arguments", Py_T_OBJECT_EX, offsetof(LazyString, arguments)},
    {"_keywords", Py_T_OBJECT_EX, offsetof(LazyString, keywords)},
    {NULL},
};

static PyType_Slot lazy_slots[] = {
    {Py_tp_init, lazy_init},
    {Py_tp_members, lazy_members},
    {Py_tp_traverse, lazy_traverse},
    {Py_tp_clear, lazy_clear},
    {Py_tp_dealloc, lazy_dealloc},
    {0, NULL},
};

static PyType_Spec lazy_spec = {
    .name = "diagnostics.core.quiet.LazyString",
    .basicsize = sizeof(LazyString),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .slots = lazy_slots,
};


/* The module. */

static PyObject *
do_nothing(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    Py_RETURN_NONE;
}

static int
add_types(PyObject *module)
{
    PyType_Spec *specs[] = {&guarded_spec, &lazy_spec};
    int status = 0;
    for (int i = 0; i < 2 && status == 0; i++) {
        PyObject *type = PyType_FromModuleAndSpec(module, specs[i], NULL);
        status = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
        Py_XDECREF(type);
    }
    return status;
}

static PyMethodDef module_methods[] = {
    {"describe_init", lazy_describe_init, METH_O},
    {"do_nothing", (PyCFunction)(void (*)(void))do_nothing, METH_FASTCALL},
    {NULL},
};

/* Interpreters share no object: both types are heap types, and no static variable holds one. */
static PyModuleDef_Slot module_slots[] = {
    {Py_mod_exec, add_types},
    {Py_mod_multiple_interpreters, Py_MOD_PER_INTERPRETER_GIL_SUPPORTED},
    {0, NULL},
};

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "diagnostics.core._quiet",
    .m_methods = module_methods,
    .m_slots = module_slots,
};

PyMODINIT_FUNC
PyInit__quiet(void)
{
    return PyModuleDef_Init(&module_definition);
}

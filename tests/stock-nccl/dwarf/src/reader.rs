//! The walk over DWARF.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use gimli::{AttributeValue, DwAt, DwTag, EndianSlice, LittleEndian};
use object::{Object, ObjectSection};

use crate::{Member, Structure};

type Bytes<'file> = EndianSlice<'file, LittleEndian>;
type Unit<'a, 'file> = gimli::UnitRef<'a, Bytes<'file>>;

pub(crate) fn read(file: &[u8], names: &[&str]) -> Result<BTreeMap<String, Structure>> {
    let elf = object::File::parse(file)?;
    let dwarf = gimli::Dwarf::load(|id| {
        let data = elf.section_by_name(id.name()).map_or(Ok(&[][..]), |section| section.data());
        data.map(|data| EndianSlice::new(data, LittleEndian))
    })?;
    let mut found = BTreeMap::new();
    let mut headers = dwarf.units();
    while found.len() < names.len()
        && let Some(header) = headers.next()?
    {
        let unit = dwarf.unit(header)?;
        let root =
            Entry { unit: unit.unit_ref(&dwarf), offset: unit.entries_tree(None)?.root()?.entry().offset() };
        for entry in root.children(&[gimli::DW_TAG_structure_type, gimli::DW_TAG_typedef])? {
            if let Some(name) = entry.name()?
                && names.contains(&name)
                && !found.contains_key(name)
                && let Some((definition, bytes)) = entry.resolve()?
            {
                let mut members = BTreeMap::new();
                definition.collect_members("", 0, &mut members)?;
                found.insert(name.to_owned(), Structure { bytes, members });
            }
        }
    }
    Ok(found)
}

#[derive(Clone, Copy)]
struct Entry<'a, 'file> {
    unit: Unit<'a, 'file>,
    offset: gimli::UnitOffset,
}

impl<'file> Entry<'_, 'file> {
    fn attribute(self, name: DwAt) -> Result<Option<AttributeValue<Bytes<'file>>>> {
        Ok(self.unit.entry(self.offset)?.attr_value(name)?)
    }

    fn number(self, name: DwAt) -> Result<Option<usize>> {
        Ok(self.attribute(name)?.and_then(|value| value.udata_value()).map(usize::try_from).transpose()?)
    }

    fn name(self) -> Result<Option<&'file str>> {
        let Some(name) = self.attribute(gimli::DW_AT_name)? else { return Ok(None) };
        Ok(Some(self.unit.attr_string(name)?.to_string()?))
    }

    fn children(self, tags: &[DwTag]) -> Result<Vec<Self>> {
        let mut tree = self.unit.entries_tree(Some(self.offset))?;
        let mut nodes = tree.root()?.children();
        let mut children = Vec::new();
        while let Some(node) = nodes.next()? {
            if tags.contains(&node.entry().tag()) {
                children.push(Self { offset: node.entry().offset(), ..self });
            }
        }
        Ok(children)
    }

    fn inner_type(self) -> Result<Option<(Self, usize)>> {
        match self.attribute(gimli::DW_AT_type)? {
            Some(AttributeValue::UnitRef(offset)) => Self { offset, ..self }.resolve(),
            _ => Ok(None),
        }
    }

    /// Follows typedefs and qualifiers to a type's definition and size. A bare declaration has neither.
    fn resolve(self) -> Result<Option<(Self, usize)>> {
        if let Some(bytes) = self.number(gimli::DW_AT_byte_size)? {
            return Ok(Some((self, bytes)));
        }
        let Some((inner, mut bytes)) = self.inner_type()? else { return Ok(None) };
        if self.unit.entry(self.offset)?.tag() != gimli::DW_TAG_array_type {
            return Ok(Some((inner, bytes)));
        }
        for dimension in self.children(&[gimli::DW_TAG_subrange_type])? {
            bytes *= dimension.number(gimli::DW_AT_upper_bound)?.map_or(0, |last| last.wrapping_add(1));
        }
        Ok(Some((self, bytes)))
    }

    fn collect_members(
        self,
        prefix: &str,
        base: usize,
        members: &mut BTreeMap<String, Member>,
    ) -> Result<()> {
        for member in self.children(&[gimli::DW_TAG_member])? {
            let (definition, bytes) = member.inner_type()?.context("a member's type has no size")?;
            let bits = member.number(gimli::DW_AT_bit_size)?.unwrap_or(8 * bytes);
            let mut bit_offset = base
                + 8 * member.number(gimli::DW_AT_data_member_location)?.unwrap_or(0)
                + member.number(gimli::DW_AT_data_bit_offset)?.unwrap_or(0);
            // DWARF 4 counts from the top of the storage unit.
            if let Some(from_top) = member.number(gimli::DW_AT_bit_offset)? {
                bit_offset += 8 * member.number(gimli::DW_AT_byte_size)?.unwrap_or(bytes) - from_top - bits;
            }
            let mut prefix = prefix.to_owned();
            if let Some(name) = member.name()? {
                prefix += name;
                members.insert(prefix.clone(), Member { bit_offset, bits });
                prefix += ".";
            }
            definition.collect_members(&prefix, bit_offset, members)?;
        }
        Ok(())
    }
}
